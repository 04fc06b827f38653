"""The `timeout=` of the calls that give a group."""

from __future__ import annotations

import math
import numbers

from .._system.interrupts import ignoring
from .._system.settings import env_text

_DEFAULT_SECONDS = 600
_MAX_SECONDS = 1e9


def given_timeout(op: str, timeout: object) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"{op}: timeout must be a number of seconds, not {timeout!r}")
    return _seconds(op, "timeout", timeout)


def default_timeout(op: str, native: float | None = None) -> float:
    """`native` is that of an adopted group. Some libraries say 0 for none."""
    if native is not None and native > 0:
        return min(native, _MAX_SECONDS)
    name = "UNICOMM_TIMEOUT"
    return _seconds(op, name, env_text(name) or _DEFAULT_SECONDS)


def _seconds(op: str, name: str, value: object) -> float:
    seconds = math.nan
    with ignoring(ValueError):
        seconds = float(str(value))
    if not 0 < seconds <= _MAX_SECONDS:
        raise ValueError(f"{op}: {name} must be above 0 and at most 1e9 seconds, not {value!r}")
    return seconds
