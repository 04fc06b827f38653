"""What each rank can run. A group uses only what every rank can."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from typing import Any

from .._contracts.backend import Implementation
from .._registry.plugins import registry
from . import crosscheck


def allowed_backends() -> list[str]:
    """Empty if all are."""
    return backend_names(os.environ.get("UNICOMM_BACKENDS", ""))


def backend_names(text: str) -> list[str]:
    return text.replace(",", " ").lower().split()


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
        #: The only backends to use, or empty for all, if the group has been configured.
        self.backends: list[str] | None = None
        #: Each distinct set, of which there are few, and the first rank that has it.
        self._first: dict[tuple[frozenset[str], tuple[str, ...]], int] = {}
        for rank, (installed, allowed, _) in enumerate(by_rank):
            self._first.setdefault((frozenset(installed), tuple(allowed)), rank)

    def configured(self, backends: list[str]) -> Capabilities:
        """The same, with these backends in place of every rank's UNICOMM_BACKENDS."""
        other = copy.copy(self)
        other.backends = backends
        return other

    def installed_backends(self) -> set[str]:
        """Those that some rank has implementations for."""
        names = (name for installed, _ in self._first for name in installed)
        return {name.partition(" ")[2].partition(".")[0].lower() for name in names}

    def allows(self, backend: str) -> bool:
        """As far as `configured` goes."""
        return not self.backends or backend.lower() in self.backends

    def objection(self, found: Implementation) -> str | None:
        for (installed, allowed), rank in self._first.items():
            if _name(found) not in installed:
                return f"it is not installed on rank {rank}"
            if self.backends is None and (reason := exclusion(found.backend, allowed)):
                return f"{reason} (rank {rank})"
        if not self.allows(found.backend):
            return f"configure(backends={','.join(self.backends or ())!r}) leaves it out"
        return None


def _name(found: Implementation) -> str:
    return f"{found.op} {found.label}"
