"""The parameters that a step takes, with their defaults and checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .backend import Call

#: As a default: the parameter must be given. From a check: the step has no such key.
MISSING: Any = object()


@dataclass(frozen=True)
class Param:
    """One entry of a step's `call.params`. Without a default, `call.step` must be given it."""

    default: Any = MISSING
    #: Gets the given value or the default, and the step, whose `params` hold the earlier entries.
    #: Returns the value as implementations will see it, or raises ValueError or TypeError.
    check: Callable[[Any, Call], Any] | None = None


#: By name, in the order in which they are checked.
Schema = Mapping[str, Param]
