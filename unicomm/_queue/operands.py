"""What starting a call needs to know of arguments that have not been checked."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .._contracts.errors import UnsupportedError
from .._contracts.framework import Framework
from .._contracts.spec import CPU, Device
from .._registry.frameworks import FRAMEWORK_BY_TYPE, framework_of
from .._system.interrupts import reraise_interrupt

_PLAIN_VALUES = (int, float, str, type(None))


def leaves(values: Iterable[Any]) -> list[Any]:
    """What may hold memory in nested tuples and lists: tensors, and objects such as handles."""
    found = []
    for value in values:
        if isinstance(value, (tuple, list)):
            found += leaves(value)
        elif not isinstance(value, _PLAIN_VALUES):
            found.append(value)
    return found


def fixed(value: Any, aliases: bool) -> Any:
    """A copy that nothing done to the caller's containers changes. Tensors keep their memory.

    With `aliases` they are new objects too, so the caller may give its own another shape or data.
    A part of a parallel layer's parameter stays itself, as an alias would lack its mark.
    """
    if isinstance(value, (tuple, list)):
        parts = [fixed(part, aliases) for part in value]
        if hasattr(value, "_make"):
            return value._make(parts)
        return parts if isinstance(value, list) else tuple(parts)
    if type(value) is dict:
        return {key: fixed(part, aliases) for key, part in value.items()}
    framework = FRAMEWORK_BY_TYPE.get(type(value)) if aliases else None
    return framework.alias(value) if framework and not hasattr(value, "_unicomm_part") else value


def place_of(operands: Sequence[Any]) -> tuple[Framework | None, Device]:
    """The framework and device of the first tensor among the operands, if it has them."""
    try:
        for operand in operands:
            if framework := FRAMEWORK_BY_TYPE.get(type(operand)) or framework_of(operand):
                return framework, framework.device(operand)
    except (TypeError, UnsupportedError) as error:  # the call's own checks name the argument
        reraise_interrupt(error)
    return None, CPU


def must_run_at_once(framework: Framework, device: Device, operands: Sequence[Any]) -> bool:
    """Whether starting a call on another thread or stream would hide it from a tool."""
    try:
        operands, operators = framework.intercept(operands)
    except UnsupportedError as error:  # the call itself meets it again, and counts
        reraise_interrupt(error)
        return True
    return operators is not None and (device == CPU or operators.is_tracing(operands))
