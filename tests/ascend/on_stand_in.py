"""Runs a command on the stand-in: `python on_stand_in.py A2 unicomm run -n 2 script.py`."""

import os
import sys

from stand_in import build

if __name__ == "__main__":
    generation, *command = sys.argv[1:]
    os.execvpe(command[0], command, os.environ | build.variables(build.built(), generation))
