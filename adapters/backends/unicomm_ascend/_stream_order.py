"""The order of a communicator's work, through CANN's events."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from _unicomm_shared.stream_order import StreamOrder
from unicomm.plugin import wait_until

from . import _cann


class CannOrder(StreamOrder):
    """All methods need the communicator's context."""

    _event = 0

    def capture_of(self, stream: int) -> bool | None:
        return _cann.is_capturing(stream) or None

    def record(self, stream: int) -> None:
        self._event = record(self._event, stream)

    def hold(self, stream: int) -> None:
        _cann.call("aclrtStreamWaitEvent", stream, self._event)

    def leave(self, stream: int) -> None:
        if not _cann.is_capturing(stream):  # a later capture could not be told from this one
            super().leave(stream)

    def drain(self, current: int, poll: Callable[[], object]) -> None:
        """Waits for the work, and raises its error.

        A replayed graph is on the current stream, and not on the one that captured it.
        """
        if self.is_marked:
            wait_until(lambda: is_reached(self._event) or poll())
            _cann.call("aclrtSynchronizeEvent", self._event)
        for stream in {self.last or current, current}:
            if not _cann.is_capturing(stream):
                _drain_stream(stream, poll)

    def close(self) -> None:
        if self._event:
            _cann.call("aclrtDestroyEvent", self._event)


def record(event: int, stream: int) -> int:
    """Marks the stream's present end, with a new event if given 0."""
    event = event or _cann.handle("aclrtCreateEventExWithFlag", _cann.EVENT_SYNC)
    _cann.call("aclrtRecordEvent", event, stream)
    return event


def is_reached(event: int) -> bool:
    status = ctypes.c_int()
    _cann.call("aclrtQueryEventStatus", event, ctypes.byref(status))
    return bool(status.value)


def _drain_stream(stream: int, poll: Callable[[], object]) -> None:
    def is_idle() -> bool:
        busy = ctypes.c_int()
        _cann.call("aclrtStreamQuery", stream, ctypes.byref(busy))
        return not busy.value

    wait_until(lambda: is_idle() or poll())
    _cann.call("aclrtSynchronizeStream", stream)  # to the query, failed work is complete
