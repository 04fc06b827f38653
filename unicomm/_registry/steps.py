"""The built-in steps, which the modules of their ops enter here."""

from __future__ import annotations

from collections.abc import Callable

from .._contracts.backend import Call, Runner
from .._contracts.params import Param, Schema

Builder = Callable[[Call], Runner]

#: Everything built in that a plugin can implement, or ask for with `call.step`.
SCHEMAS: dict[str, Schema] = {}
#: Each op's form in terms of other ops and local kernels, for when no backend has its own.
PORTABLE: dict[str, Builder] = {}


def declare_step(name: str, /, **params: Param) -> None:
    SCHEMAS[name] = params


def portable(op: str, /, **params: Param) -> Callable[[Builder], Builder]:
    """Declares a step, with the decorated function as its portable form."""
    declare_step(op, **params)
    return lambda build: PORTABLE.setdefault(op, build)
