"""Options that several commands have."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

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
