"""`unicomm demo`."""

from __future__ import annotations

import sys

import typer

from .._tools.processes import launch
from .options import Ranks


def demo(ranks: Ranks = 2) -> None:
    """Run the four headline ops in each installed framework and check them against one process."""
    raise typer.Exit(launch([sys.executable, "-m", "unicomm._tools.demo_rank"], ranks))
