"""Times a pair's messages. They are none of the group's calls, so nothing else would."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from unicomm.plugin import awake_seconds

from . import _cann
from ._stream_order import is_reached, record


@dataclass(eq=False)
class _Message:
    #: At its end.
    event: int
    is_awaited: Callable[[], bool]
    #: When it was first seen to be the latest that someone waits for.
    since: float | None = None


class MessageWatch:
    """Its methods need the communicator's lock and, to touch events, its context."""

    def __init__(self) -> None:
        self._messages: deque[_Message] = deque()
        self._spare_events: list[int] = []

    def add(self, stream: int, is_awaited: Callable[[], bool]) -> None:
        """After one has been queued."""
        self.drop_arrived()
        event = record(self._spare_events.pop() if self._spare_events else 0, stream)
        self._messages.append(_Message(event, is_awaited))

    def await_all(self) -> None:
        for message in self._messages:
            message.is_awaited = lambda: True

    def is_overdue(self, timeout: float) -> bool:
        """Unless it has arrived. This does not ask the device, which a capture may forbid."""
        latest = next((each for each in reversed(self._messages) if each.is_awaited()), None)
        if latest is None:
            return False
        latest.since = latest.since or time.monotonic()
        return awake_seconds(time.monotonic() - latest.since) >= timeout

    def drop_arrived(self) -> None:
        while self._messages and is_reached(self._messages[0].event):
            self._spare_events.append(self._messages.popleft().event)

    def close(self) -> None:
        for event in (*self._spare_events, *(message.event for message in self._messages)):
            _cann.call("aclrtDestroyEvent", event)
