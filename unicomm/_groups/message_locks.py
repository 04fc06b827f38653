"""The locks of sends and receives. One thread may send while another waits to receive."""

from __future__ import annotations

import threading
from collections.abc import Iterator

from .._contracts.errors import CommError
from .._health.monitor import Monitor


class MessageLocks:
    """A thread that holds one must not wait for the group's lock, which `drain` is called with."""

    def __init__(self) -> None:
        #: For making a pair's planner.
        self.pairing = threading.Lock()
        self._locks: dict[str, dict[int, threading.RLock]] = {"send": {}, "recv": {}}

    def of(self, op: str, peer: int) -> threading.RLock:
        locks = self._locks[op]
        return locks.get(peer) or locks.setdefault(peer, threading.RLock())

    def each(self, *ops: str) -> Iterator[threading.RLock]:
        for op in ops:
            yield from list(self._locks[op].values())

    def drain(self, monitor: Monitor, error: CommError) -> None:
        """Lets the sends under way finish, and ends the waits of receives with `error`."""
        for op, interruption in (("send", None), ("recv", error)):
            monitor.interruption = interruption
            for lock in self.each(op):
                with lock:
                    pass
        monitor.interruption = None
