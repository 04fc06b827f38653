"""`unicomm run`."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Annotated

import typer

from .._tools.processes import launch
from .options import Ranks

_STANDARD_OUTPUT = 1  # sys.stdout is None if it is closed


def run(
    ranks: Ranks,
    script: Annotated[str, typer.Argument(help="A Python script, or with -m a module.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed on untouched.")] = None,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="Run a module, as python -m does.")
    ] = False,
) -> None:
    """Start N ranks of a script on this host.

    Each rank gets UNICOMM_RANK and UNICOMM_SIZE, and the variables that torchrun would set. When
    one fails, the others have a few seconds to report and are then stopped.
    """
    if module and not _may_import(script):
        raise typer.BadParameter(f"there is no module named {script!r}")
    if not module and not os.path.exists(script):
        raise typer.BadParameter(f"the script {script!r} does not exist")
    # To a file, Python would hold output back and lose it with a killed rank. To a terminal it
    # writes whole lines, which -u would cut into pieces that mix with other ranks'.
    unbuffered = [] if os.isatty(_STANDARD_OUTPUT) else ["-u"]
    command = [sys.executable, *unbuffered, "-m" if module else "--", script, *(args or ())]
    raise typer.Exit(launch(command, ranks))


def _may_import(module: str) -> bool:
    package = module.partition(".")[0]  # looking deeper would run the package in the launcher
    return bool(package) and bool(
        importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
        or importlib.util.find_spec(package)
    )
