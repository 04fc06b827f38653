"""Has the survivors of a failed group agree on who they are, though more may die meanwhile.

Ranks append to one log, whose order all see alike. Every decision follows from the log alone.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from .._contracts.errors import CommTimeoutError, PeerLostError, name_ranks
from .._health.monitor import Monitor
from .._system.clock import awake_since
from .._system.interrupts import ignoring

if TYPE_CHECKING:
    from .group import Group

_POLL_SECONDS = 0.005


def regroup(
    monitor: Monitor, late: Collection[int], form: Callable[[str, list[int], Any], Group]
) -> Group:
    """`form(name, ranks, poll)` makes the group. `late` ranks have had their time already."""
    for attempt in itertools.count():
        log = _Attempt(monitor, attempt)
        log.write("here")
        members = log.decide("members", "here", [r for r in range(monitor.size) if r not in late])
        if monitor.rank not in members:
            raise CommTimeoutError(
                f"shrink: {name_ranks(members)} went on without late rank {monitor.rank}",
                [monitor.rank],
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
        late = [rank for rank in range(monitor.size) if rank not in triers]
    raise AssertionError


class _Attempt:
    def __init__(self, monitor: Monitor, number: int) -> None:
        self._monitor, self._number = monitor, number

    def write(self, kind: str, value: object = None) -> None:
        self._monitor.shared_file.append([self._number, kind, self._monitor.rank, value])

    def ranks(self, kind: str) -> list[int]:
        return sorted(rank for rank, _ in self._records(kind))

    def decide(self, decision: str, kind: str, awaited: list[int]) -> list[int]:
        """Those who write `kind` before they exit or time runs out. The first verdict stands."""
        start = time.monotonic()
        while not (verdicts := self._records(decision)):
            alive = {rank for rank in awaited if not self._monitor.is_gone(rank)}
            arrived = self.ranks(kind)
            if alive <= set(arrived) or awake_since(start) > self._monitor.timeout:
                self.write(decision, arrived)
            else:
                time.sleep(_POLL_SECONDS)
        ranks: list[int] = verdicts[0][1]
        return ranks

    def watcher(self, members: list[int]) -> Callable[[], None]:
        def poll() -> None:
            if lost := [*filter(self._monitor.is_gone, members), *self.ranks("failed")]:
                raise PeerLostError(f"{name_ranks(lost)} left during shrink", lost)

        return poll

    def _records(self, kind: str) -> list[tuple[int, Any]]:
        records = self._monitor.shared_file.records()
        return [(r[2], r[3]) for r in records if r[:2] == [self._number, kind]]
