"""What each rank can run. A group uses only what every rank can."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from .._contracts.backend import Implementation
from .._registry.plugins import registry
from . import crosscheck


def allowed_backends() -> list[str]:
    """Empty if all are."""
    return os.environ.get("UNICOMM_BACKENDS", "").replace(",", " ").lower().split()


def exclusion(backend: str, allowed: Sequence[str]) -> str | None:
    if allowed and backend.lower() not in allowed:
        return f"UNICOMM_BACKENDS={','.join(allowed)} leaves it out"
    return None


def local_capabilities() -> list[Any]:
    installed = [_name(found) for found in registry().implementations]
    return [installed, allowed_backends(), crosscheck.is_wanted()]


class Capabilities:
    def __init__(self, by_rank: Sequence[list[Any]]) -> None:
        #: Whether any rank has set UNICOMM_CHECK.
        self.checks = any(checks for *_, checks in by_rank)
        #: Each distinct set, of which there are few, and the first rank that has it.
        self._first: dict[tuple[frozenset[str], tuple[str, ...]], int] = {}
        for rank, (installed, allowed, _) in enumerate(by_rank):
            self._first.setdefault((frozenset(installed), tuple(allowed)), rank)

    def objection(self, found: Implementation) -> str | None:
        for (installed, allowed), rank in self._first.items():
            if _name(found) not in installed:
                return f"it is not installed on rank {rank}"
            if reason := exclusion(found.backend, allowed):
                return f"{reason} (rank {rank})"
        return None


def _name(found: Implementation) -> str:
    return f"{found.op} {found.label}"
