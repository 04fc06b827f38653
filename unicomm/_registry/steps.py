"""The built-in steps, which the modules of their ops enter here, and the options of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .._contracts.backend import ANY, Call, Implementation, Runner
from .._contracts.params import MISSING, Param, Schema

Builder = Callable[[Call], Runner]
#: The name and the value of each option that a call does not leave at its default.
Options = Iterator[tuple[str, object]]
OptionReader = Callable[[Call], Options]

#: Everything built in that a plugin can implement, or ask for with `call.step`.
SCHEMAS: dict[str, Schema] = {}
#: Each op's form in terms of other ops and local kernels, for when no backend has its own.
PORTABLE: dict[str, Builder] = {}
_OPERAND_OPTIONS: dict[str, list[OptionReader]] = {}


class Argument(Param):
    """A parameter that every implementation of its step must follow, whatever its value.

    Any other `Param` with a default is an option. What is added to a released step must be one.
    """


def declare_step(name: str, /, **params: Param) -> None:
    SCHEMAS[name] = params


def portable(op: str, /, **params: Param) -> Callable[[Builder], Builder]:
    """Declares a step, with the decorated function as its portable form."""
    declare_step(op, **params)
    return lambda build: PORTABLE.setdefault(op, build)


def operand_options(*steps: str) -> Callable[[OptionReader], OptionReader]:
    """Declares options that show in a call's operands, and have no parameter.

    Like a parameter that is an option, they decide which implementation runs. So the ranks must
    agree on them.
    """

    def add(read: OptionReader) -> OptionReader:
        for step in steps:
            _OPERAND_OPTIONS.setdefault(step, []).append(read)
        return read

    return add


def options_of(call: Call) -> Options:
    for name, param in SCHEMAS.get(call.op, {}).items():
        is_option = param.default is not MISSING and not isinstance(param, Argument)
        if is_option and (value := call.params.get(name, param.default)) != param.default:
            yield name, value
    for read in _OPERAND_OPTIONS.get(call.op, ()):
        yield from read(call)


def not_understood(found: Implementation, call: Call) -> str | None:
    """Why the implementation must not see the call: it could take it for one that it knows."""
    for name, value in options_of(call):
        values = found.understands.get(name, ())
        if values is not ANY and value not in values:
            return f"it does not take {name}={value!r}"
    return None
