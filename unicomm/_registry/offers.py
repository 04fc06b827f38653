"""Checks what a plugin offers, before any of it is taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from numbers import Real

from .._contracts.backend import Backend, Implementation
from .._contracts.framework import FrameworkLoader


def require_fields(item: object) -> None:
    """Those that are read for every plugin, so that a bad one would break all groups."""
    for kind, field, wanted in (
        (Backend, "name", str),
        (Backend, "device_type", str),
        (FrameworkLoader, "module", str),
        (Implementation, "op", str),
        (Implementation, "priority", Real),
    ):
        if isinstance(item, kind) and not isinstance(value := getattr(item, field, None), wanted):
            raise TypeError(f"{type(item).__name__}.{field} cannot be {value!r}")


def full_name(found: Implementation) -> str:
    return f"{found.label} for {found.op}"


def require_free(names: Iterable[str], used: Iterable[str]) -> None:
    counts = Counter(names)
    if taken := counts.keys() & set(used):
        raise ValueError(f"unicomm or another plugin already provides {', '.join(sorted(taken))}")
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"it provides {', '.join(repeated)} twice")
