"""Output that the tools share."""

from __future__ import annotations

import sys

from rich import box
from rich.console import Console
from rich.table import Table


def console() -> Console:
    """Reads no markup: error messages and shapes are full of square brackets."""
    width = None if sys.stdout.isatty() else 200
    return Console(markup=False, emoji=False, highlight=False, width=width)


def table(title: str, left: list[str], right: list[str] | None = None) -> Table:
    """A table with columns of text, then columns of figures."""
    result = Table(
        title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False
    )
    result.min_width = len(title)
    for header in left:
        result.add_column(header, overflow="fold")
    for header in right or ():
        result.add_column(header, justify="right", overflow="fold")
    return result


def size_text(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << shift:
            return f"{nbytes / (1 << shift):.4g} {unit}"
    return f"{nbytes} B"


def note(message: str) -> None:
    sys.stderr.write(f"unicomm: {message}\n")
    sys.stderr.flush()


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
