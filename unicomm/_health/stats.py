"""What a rank has called on a group, and for whom it has waited."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

_MAX_RANKS_SHOWN = 16


class Counters(Protocol):
    def __getitem__(self, rank: int, /) -> int: ...


@dataclass(frozen=True, repr=False)
class Stats:
    """What `Group.stats` returns. It prints as a table."""

    #: By op name: the calls that this rank has made.
    calls: dict[str, int]
    #: By op name: the bytes of this rank's inputs to them.
    bytes: dict[str, int]
    #: By rank: the seconds that this rank has waited for it as the last to arrive.
    waited_for: list[float]

    def __repr__(self) -> str:
        ops = [(op, f"{calls:,}", f"{self.bytes[op]:,}") for op, calls in self.calls.items()]
        longest = sorted(enumerate(self.waited_for), key=lambda item: -item[1])[:_MAX_RANKS_SHOWN]
        waits = [(f"rank {rank}", f"{seconds:.6f}", "") for rank, seconds in longest if seconds]
        rows = [("op", "calls", "bytes"), *ops, ("waited for", "seconds", ""), *waits]
        left, middle, right = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(f"{a:<{left}}  {b:>{middle}}  {c:>{right}}".rstrip() for a, b, c in rows)


class Waits:
    """The seconds waited for each rank, from all that measure them."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._seconds = rank, [0.0] * size
        #: Nanoseconds that native code or a device adds up, and the rank that each entry is for.
        self._counters: list[tuple[Counters, Sequence[int]]] = []
        self._taken = [0.0] * size
        self._totals_at_reset: dict[str, tuple[int, int]] = {}
        self._seconds_at_reset = [0.0] * size
        self._resetting = threading.RLock()

    def include(self, nanoseconds: Counters, ranks: Sequence[int]) -> None:
        self._counters.append((nanoseconds, ranks))

    def add(self, rank: int, seconds: float, delay: Sequence[float] = (0, 0)) -> None:
        """`delay` is that rank's `take_longest`: so much of the wait is owed to another."""
        culprit = int(delay[0])
        owed = min(seconds, delay[1]) if 0 <= culprit < len(self._seconds) else 0
        if owed > 0 and culprit != self._rank:
            self._seconds[culprit] += owed
            seconds -= owed
        self._seconds[rank] += seconds

    def take_longest(self) -> tuple[int, float]:
        """The rank that was waited for most since this was last asked, and for how long."""
        before, self._taken = self._taken, self.totals()
        waits = [now - then for now, then in zip(self._taken, before, strict=True)]
        return waits.index(longest := max(waits)), longest

    def totals(self) -> list[float]:
        totals = [*self._seconds]
        for nanoseconds, ranks in self._counters:
            for index, rank in enumerate(ranks):
                totals[rank] += nanoseconds[index] / 1e9
        return totals

    def close(self) -> None:
        """Before the counters' memory is freed."""
        with self._resetting:
            self._seconds, self._counters = self.totals(), []

    def stats(
        self, totals: Mapping[str, Sequence[int]], carried: list[float], reset: bool
    ) -> Stats:
        """`totals` are the calls and bytes of each op since the group began.

        `carried` are the seconds waited for each rank in calls made on the group's behalf.
        """
        with self._resetting:
            now = {op: (calls, nbytes) for op, (calls, nbytes) in sorted([*totals.items()])}
            then = self._totals_at_reset
            seconds = [a + b for a, b in zip(self.totals(), carried, strict=True)]
            since = {op: then.get(op, (0, 0)) for op in now if now[op][0] > then.get(op, (0,))[0]}
            stats = Stats(
                {op: now[op][0] - calls for op, (calls, _) in since.items()},
                {op: now[op][1] - nbytes for op, (_, nbytes) in since.items()},
                [max(0.0, a - b) for a, b in zip(seconds, self._seconds_at_reset, strict=True)],
            )
            if reset:
                self._totals_at_reset, self._seconds_at_reset = now, seconds
            return stats
