"""Runs a soak, with its progress on the terminal, and reports it."""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path

from ... import __version__
from ..._system.machine import cores, cpu_name
from ..processes import thread_budget
from ..terminal import note
from .tally import Goal, Tally


def run(tally: Tally, goal: Goal, timeout: float, json_file: Path | None) -> int:
    """Returns the exit status."""
    note(f"soaking with seed {tally.seed}")
    start, terminal = time.monotonic(), sys.stderr.isatty()

    # A progress bar's thread would make it unsafe to fork the ranks.
    def show(done: int) -> None:
        if terminal:
            line = f"{done:,} of {goal.ops:,} ops, {tally.kills} of {goal.kills} kills"
            sys.stderr.write(f"{line}, {tally.counts.total()} faults\r")

    os.environ.update(thread_budget(tally.ranks))  # NumPy reads it at import
    from . import supervisor

    try:
        supervisor.soak(tally, goal, timeout, show)
    except KeyboardInterrupt:
        tally.interrupted = True
    if terminal:
        sys.stderr.write("\x1b[K")
    seconds = time.monotonic() - start
    tally.show(seconds)
    if json_file:
        about = {"version": __version__, "machine": f"{cores()} cores of {cpu_name()}"}
        results = {**about, "seconds": seconds, **tally.results()}
        json_file.write_text(json.dumps(results, indent=2) + "\n")
    return 130 if tally.interrupted else int(bool(tally.faults))
