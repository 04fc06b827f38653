"""Kinds of parameter that several steps have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._call.checks import require_choice
from .._contracts.arguments import integer
from .._contracts.backend import Call
from .._contracts.params import MISSING, Param
from .._contracts.spec import Spec
from .._registry.steps import Argument


def one_of(name: str, choices: Sequence[str | None]) -> Param:
    """The first is the default."""

    def check(value: Any, step: Call) -> Any:
        require_choice(name, value, choices)
        return value

    return Param(choices[0], check)


def a_rank(name: str, default: Any = MISSING) -> Param:
    def check(value: Any, step: Call) -> int:
        if not 0 <= (rank := integer(name, value)) < step.size:
            raise ValueError(f"{name}={rank} is not a rank of a group of {step.size}")
        return rank

    return Argument(default, check)


def a_count(name: str, least: int, default: Any = MISSING) -> Param:
    def check(value: Any, step: Call) -> int:
        if (count := integer(name, value)) < least:
            raise ValueError(f"{name} must be {least} or more, not {count}")
        return count

    return Argument(default, check)


def spec_at(specs: Sequence[Spec], index: int, kind: str) -> Spec:
    """For a check that needs one of a step's inputs or outputs."""
    if index >= len(specs):
        raise ValueError(f"it needs {index + 1} or more {kind}, not {len(specs)}")
    return specs[index]
