"""The built-in steps, which the modules of their ops enter here."""

from __future__ import annotations

from collections.abc import Callable

from .._contracts.backend import Call, Runner
from .._contracts.params import Param, Schema

Builder = Callable[[Call], Runner]
#: Names what a call uses of the things that one version of the plugin API added, or gives None.
#: It may use only facts that all ranks share, as it decides which implementation they choose.
Addition = Callable[[Call], str | None]

#: Everything built in that a plugin can implement, or ask for with `call.step`.
SCHEMAS: dict[str, Schema] = {}
#: Each op's form in terms of other ops and local kernels, for when no backend has its own.
PORTABLE: dict[str, Builder] = {}
#: By step: a version of the plugin API, and the test for what that version added to the step.
_ADDITIONS: dict[str, list[tuple[int, Addition]]] = {}


def declare_step(name: str, /, **params: Param) -> None:
    SCHEMAS[name] = params


def portable(op: str, /, **params: Param) -> Callable[[Builder], Builder]:
    """Declares a step, with the decorated function as its portable form."""
    declare_step(op, **params)
    return lambda build: PORTABLE.setdefault(op, build)


def added_in_api(version: int, *steps: str) -> Callable[[Addition], Addition]:
    """Keeps the calls in which the decorated function finds something from older plugins."""

    def add(addition: Addition) -> Addition:
        for step in steps:
            _ADDITIONS.setdefault(step, []).append((version, addition))
        return addition

    return add


def beyond_api(call: Call, api: int) -> str | None:
    """Why a plugin for that API must not see the call: it would take it for one that it knows."""
    for version, addition in _ADDITIONS.get(call.op, ()):
        if version > api and (used := addition(call)):
            return f"its plugin has UNICOMM_API = {api}, and {used} needs {version}"
    return None
