"""Has the survivors of a failed group agree on who they are, though more may die meanwhile.

Ranks append to one log, whose order all see alike. Every decision follows from the log alone.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._contracts.errors import (
    CommError,
    CommTimeoutError,
    PeerLostError,
    UnsupportedError,
    name_ranks,
)
from .._health.monitor import Monitor
from .._health.roots import roots_of
from .._system.clock import awake_since, wait_until
from .._system.interrupts import ignoring

if TYPE_CHECKING:
    from .group import Group


def regroup(
    monitor: Monitor, failure: CommError, form: Callable[[str, list[int], Any], Group]
) -> Group:
    """`form(name, ranks, poll)` makes the group."""
    late, failed = _stuck(monitor, failure), list[int]()
    for attempt in itertools.count():
        log = _Attempt(monitor, attempt)
        log.write("here")
        members = log.decide("members", "here", [r for r in range(monitor.size) if r not in late])
        if monitor.rank not in members:
            raise CommTimeoutError(
                f"shrink: {name_ranks(members)} went on without late rank {monitor.rank}",
                [monitor.rank],
            )
        if monitor.store_holder not in (None, *members):
            raise UnsupportedError(
                f"shrink: the group's store has gone with rank {monitor.store_holder}; "
                "meet again with connect"
            )
        group = None
        with ignoring(PeerLostError, CommTimeoutError):
            group = form(f"shrink/{attempt}", members, log.watcher(members))
        if group is None:
            log.write("failed")
        log.write("tried")
        triers = log.decide("triers", "tried", members)
        if group and triers == members and not log.ranks("failed"):
            return group
        if group:
            group.close()
        if triers == failed:
            raise CommError(f"shrink: {name_ranks(triers)} are alive, but cannot form a group")
        failed = members
        late = [rank for rank in range(monitor.size) if rank not in triers]
    raise AssertionError


def _stuck(monitor: Monitor, failure: CommError) -> list[int]:
    """The ranks that have had their time already, in this group or another."""
    late = {root.process.token for root in roots_of(failure) if root.state == "late"}
    return [rank for rank, process in enumerate(monitor.chain.processes) if process.token in late]


class _Attempt:
    def __init__(self, monitor: Monitor, number: int) -> None:
        self._monitor, self._number = monitor, number

    def write(self, kind: str, value: object = None) -> None:
        self._monitor.shared_file.append([self._number, kind, self._monitor.rank, value])

    def ranks(self, kind: str) -> list[int]:
        return sorted(rank for rank, _ in self._records(kind))

    def decide(self, decision: str, kind: str, awaited: list[int]) -> list[int]:
        """Those who write `kind` before they exit or time runs out. The first verdict stands."""
        monitor, start = self._monitor, time.monotonic()

        def is_due() -> bool:
            nonlocal start
            missing = {rank for rank in awaited if not monitor.is_gone(rank)} - {*self.ranks(kind)}
            if any(monitor.chain.is_waiting(rank, monitor.timeout) for rank in missing):
                start = time.monotonic()  # that wait has a timeout of its own
            return not missing or awake_since(start) > monitor.timeout

        wait_until(lambda: self._records(decision) or is_due())
        self.write(decision, self.ranks(kind))
        ranks: list[int] = self._records(decision)[0][1]
        return ranks

    def watcher(self, members: list[int]) -> Callable[[], None]:
        def poll() -> None:
            if lost := [*filter(self._monitor.is_gone, members), *self.ranks("failed")]:
                raise PeerLostError(f"{name_ranks(lost)} left during shrink", lost)

        return poll

    def _records(self, kind: str) -> list[tuple[int, Any]]:
        records = self._monitor.shared_file.records()
        return [(r[2], r[3]) for r in records if r[:2] == [self._number, kind]]
