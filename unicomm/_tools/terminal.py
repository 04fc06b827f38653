"""Options and output that the commands share."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from .._groups.forming import MAX_RANKS


def _check_ranks(count: int) -> int:
    if not 1 <= count <= MAX_RANKS:
        raise typer.BadParameter(f"the number of ranks must be 1 to {MAX_RANKS}, not {count}")
    return count


Ranks = Annotated[
    int,
    typer.Option(
        "-n", "--ranks", metavar="N", callback=_check_ranks, help=f"Ranks, 1 to {MAX_RANKS}."
    ),
]


def require_writable(option: str, path: Path | None) -> None:
    if path is None:
        return
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}"
        raise typer.BadParameter(message, param_hint=option) from None
    if not existed:
        path.unlink()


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


def note(message: str) -> None:
    sys.stderr.write(f"unicomm: {message}\n")
    sys.stderr.flush()


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
