"""The built-in steps, which the modules of their ops enter here."""

from __future__ import annotations

from collections.abc import Callable

from .._contracts.backend import Call, Runner

Builder = Callable[[Call], Runner]

#: Each op's form in terms of other ops and local kernels, for when no backend has its own.
PORTABLE: dict[str, Builder] = {}
WITHOUT_PORTABLE_FORM = ("exchange_bytes", "send", "recv", "barrier", "split")


def portable(op: str) -> Callable[[Builder], Builder]:
    return lambda build: PORTABLE.setdefault(op, build)
