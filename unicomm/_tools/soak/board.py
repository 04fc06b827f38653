"""What the supervisor and the ranks tell each other. It outlasts a killed rank."""

from __future__ import annotations

import enum
import json
import mmap
import signal
import tempfile
from collections import defaultdict
from typing import Any, NamedTuple

#: Stands for Ctrl-C on one rank. SIGINT would not do, as a terminal sends it to every rank.
INTERRUPT = signal.SIGUSR1
#: Of the counters, each with a word for every rank.
_ROWS = 5
_NAME_BYTES = 32


class Phase(enum.IntEnum):
    STARTING = 0
    BETWEEN = 1
    OP = 2
    SPLIT = 3


class Orders(NamedTuple):
    """For one life of the job."""

    seed: int
    size: int
    first: int
    #: The op before which the ranks stop. With None they go on until one of them is lost.
    end: int | None
    #: From this op on they split before each one, so that a kill is likely to land in a split.
    splits_from: int | None
    timeout: float
    #: The ranks also work in rows and columns, so some wait for a lost rank only through others.
    has_grid: bool = False
    #: A rank is going to be stopped, which only a timeout shows.
    has_stop: bool = False


class Board:
    """Made before the ranks are forked, each of which then sets `rank`."""

    def __init__(self, orders: Orders) -> None:
        self.orders, self.rank, size = orders, 0, orders.size
        self._logs = [tempfile.TemporaryFile(buffering=0) for _ in range(size)]  # noqa: SIM115
        names_at = _ROWS * 8 * size
        memory = memoryview(mmap.mmap(-1, names_at + size * _NAME_BYTES))
        words, self._names = memory[:names_at].cast("q"), memory[names_at:]
        #: By rank: the ops finished in this life, the same after the shrink, the Phase, and the
        #: number of the latest barrier entered, before the shrink and after it.
        self.done, self.done_shrunk, self.phases, self.barriers, self._barriers_shrunk = (
            words[row * size : (row + 1) * size] for row in range(_ROWS)
        )
        for rank in range(size):  # 0 would pass for the barrier of op 0
            self.barriers[rank] = self._barriers_shrunk[rank] = -1

    def note_shrink(self) -> None:
        """The ops' numbers start again, while a slower rank may still check its last barrier."""
        self.barriers = self._barriers_shrunk

    def enter(self, phase: Phase, name: str) -> None:
        self._name(self.rank)[:] = name.encode().ljust(_NAME_BYTES)
        self.phases[self.rank] = phase

    def leave(self) -> None:
        self.phases[self.rank] = Phase.BETWEEN

    def whereabouts(self, rank: int) -> str:
        if self.phases[rank] == Phase.STARTING:
            return f"rank {rank} was starting"
        side = "after" if self.phases[rank] == Phase.BETWEEN else "in"
        name = self._name(rank).tobytes().decode().strip()
        return f"rank {rank} was at op {self.orders.first + self.done[rank]}, {side} {name}"

    def post(self, kind: str, **facts: Any) -> None:
        event = {"kind": kind, "rank": self.rank, **facts}
        self._logs[self.rank].write(json.dumps(event).encode() + b"\n")

    def collect(self) -> defaultdict[str, list[dict[str, Any]]]:
        """Every event by its kind. Call it once, after the ranks have ended."""
        events = defaultdict(list)
        for log in self._logs:
            with log:
                log.seek(0)
                *lines, _cut_by_a_kill = log.read().split(b"\n")
            for event in map(json.loads, lines):
                events[event["kind"]].append(event)
        return events

    def _name(self, rank: int) -> memoryview:
        return self._names[rank * _NAME_BYTES : (rank + 1) * _NAME_BYTES]
