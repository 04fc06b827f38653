"""How a bad argument is reported: as a ValueError or TypeError that names the op."""

from __future__ import annotations

import operator
from typing import Any

from .._system.interrupts import is_interrupt, reraise_interrupt


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError as error:
        reraise_interrupt(error)
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def named(op: str, error: Exception) -> Exception:
    """Puts the op's name before the message of a bad-argument error."""
    if type(error) in (TypeError, ValueError) and not is_interrupt(error):
        error.args = (f"{op}: {error}",)
    return error
