"""What each rank can run. A group uses only what every rank can."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Sequence
from typing import Any

from .._contracts.backend import ANY, Implementation
from .._registry.plugins import registry
from .._system.interrupts import reraise_interrupt
from .._system.settings import env_flag, env_list


def allowed_backends() -> list[str]:
    """Empty if all are."""
    return env_list("UNICOMM_BACKENDS")


def exclusion(backend: str, allowed: Sequence[str]) -> str | None:
    if not allowed or backend.lower() in allowed:
        return None
    reason = f"UNICOMM_BACKENDS={','.join(allowed)} leaves it out"
    # An unknown name is no error in itself: one setting may serve hosts with different plugins.
    known = sorted(name.lower() for name in registry().backends)
    if unknown := [name for name in allowed if name not in known]:
        reason += f", and {unknown[0]!r} is none of the backends {', '.join(known)}"
    return reason


def local_capabilities() -> list[Any]:
    installed = {_name(found): _options_digest(found) for found in registry().implementations}
    try:
        checks, problem = env_flag("UNICOMM_CHECK"), None
    except ValueError as error:  # raised now, it would leave the others waiting for this rank
        reraise_interrupt(error)
        checks, problem = False, str(error)
    return [installed, allowed_backends(), checks, problem]


class Capabilities:
    def __init__(self, by_rank: Sequence[list[Any]]) -> None:
        for rank, (*_, problem) in enumerate(by_rank):
            if problem:
                raise ValueError(f"{problem} (rank {rank})")
        #: Whether any rank has set UNICOMM_CHECK.
        self.checks = any(checks for _, _, checks, _ in by_rank)
        #: The only backends to use, or empty for all, if the group has been configured.
        self.backends: list[str] | None = None
        #: Each distinct set, of which there are few, and the first rank that has it.
        self._first: dict[tuple[frozenset[tuple[str, int]], tuple[str, ...]], int] = {}
        for rank, (installed, allowed, *_) in enumerate(by_rank):
            self._first.setdefault((frozenset(installed.items()), tuple(allowed)), rank)

    def configured(self, backends: list[str]) -> Capabilities:
        """The same, with these backends in place of every rank's UNICOMM_BACKENDS."""
        other = copy.copy(self)
        other.backends = backends
        return other

    def installed_backends(self) -> set[str]:
        """Those that some rank has implementations for."""
        names = (name for installed, _ in self._first for name, _ in installed)
        return {name.partition(" ")[2].partition(".")[0].lower() for name in names}

    def allows(self, backend: str) -> bool:
        """As far as `configured` goes."""
        return not self.backends or backend.lower() in self.backends

    def objection(self, found: Implementation) -> str | None:
        name = _name(found)
        mine = name, _options_digest(found)
        for (installed, allowed), rank in self._first.items():
            if mine not in installed:
                if name in dict(installed):
                    return f"it understands other options on rank {rank}"
                return f"it is not installed on rank {rank}"
            if self.backends is None and (reason := exclusion(found.backend, allowed)):
                return f"{reason} (rank {rank})"
        if not self.allows(found.backend):
            return f"configure(backends={','.join(self.backends or ())!r}) leaves it out"
        return None


def _name(found: Implementation) -> str:
    return f"{found.op} {found.label}"


def _options_digest(found: Implementation) -> int:
    """Ranks with two versions of a plugin would otherwise choose differently."""
    options = (
        (name, None if values is ANY else sorted(map(repr, values)))
        for name, values in sorted(found.understands.items())
    )
    return zlib.crc32(repr([*options]).encode())
