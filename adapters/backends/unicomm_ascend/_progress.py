"""Tells which eager call the device is in, as HCCL does not say how long one has waited."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from . import _cann
from ._stream_order import is_reached, record


@dataclass(eq=False)
class _Queued:
    #: Events.
    start: int
    end: int
    is_awaited: Callable[[], bool]
    #: When the device was first seen in it while someone waited.
    since: float | None = None


class Progress:
    """Its methods need the communicator's lock and, to touch events, its context."""

    def __init__(self) -> None:
        self._calls: deque[_Queued] = deque()
        self._spare_events: list[int] = []

    def mark(self, stream: int) -> int:
        return record(self._spare_events.pop() if self._spare_events else 0, stream)

    def add(self, start: int, stream: int, is_awaited: Callable[[], bool]) -> None:
        """After a call has been queued behind the mark `start`."""
        self._calls.append(_Queued(start, self.mark(stream), is_awaited))

    def await_all(self) -> None:
        for call in self._calls:
            call.is_awaited = lambda: True

    def stuck_since(self) -> float | None:
        """Ask it often. Whoever waits for a later call waits for the oldest one too."""
        with _cann.despite_captures():
            while self._calls and is_reached(self._calls[0].end):
                ended = self._calls.popleft()
                self._spare_events += ended.start, ended.end
            if not any(call.is_awaited() for call in self._calls):
                return None
            if (oldest := self._calls[0]).since is None and is_reached(oldest.start):
                oldest.since = time.monotonic()
        return oldest.since

    def close(self) -> None:
        in_use = [event for call in self._calls for event in (call.start, call.end)]
        for event in (*self._spare_events, *in_use):
            _cann.call("aclrtDestroyEvent", event)
