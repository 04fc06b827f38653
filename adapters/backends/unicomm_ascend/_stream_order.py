"""Keeps a communicator's work in the order of its calls, whichever streams they use."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from unicomm.plugin import wait_until

from . import _cann


class StreamOrder:
    """When the stream changes, the new one waits for the end of the old one.

    A stream that is not permanent, as none of Paddle's is, may have been destroyed by then. So its
    end is marked at the end of every call. All methods need the communicator's context.
    """

    def __init__(self) -> None:
        #: The latest call's stream, or 0 before the first call.
        self.last = 0
        self._is_permanent = True
        self._event = 0
        #: Whether `_event` marks where the latest call left a stream that is not permanent.
        self._is_marked = False

    def enter(self, stream: int, is_permanent: Callable[[], bool]) -> None:
        """Before a call queues its work."""
        if stream == self.last and self._is_permanent:
            return
        if self.last not in (0, stream) and self._mark_last_for(stream):
            _cann.call("aclrtStreamWaitEvent", stream, self._event)
        self.last, self._is_permanent, self._is_marked = stream, is_permanent(), False

    def leave(self, current_stream: Callable[[], int]) -> None:
        """After a call. Reading the stream launches what is left in torch_npu's task queue."""
        if not self._is_permanent and not _cann.is_capturing(stream := current_stream()):
            self._event, self._is_marked = record(self._event, stream), True

    def drain(self, current: int, poll: Callable[[], object]) -> None:
        """Waits for the work, and raises its error.

        A replayed graph is on the current stream, and not on the one that captured it.
        """
        if self._is_marked:
            wait_until(lambda: is_reached(self._event) or poll())
            _cann.call("aclrtSynchronizeEvent", self._event)
        for stream in {self.last, current} if self._is_permanent else {current}:
            if not _cann.is_capturing(stream):
                _drain_stream(stream, poll)

    def close(self) -> None:
        if self._event:
            _cann.call("aclrtDestroyEvent", self._event)

    def _mark_last_for(self, stream: int) -> bool:
        """Whether `stream` can now wait for the event.

        An event cannot cross into or out of a capture. There the caller orders the work.
        """
        if not self._is_permanent:
            return self._is_marked and not _cann.is_capturing(stream)
        if _cann.is_capturing(self.last) != _cann.is_capturing(stream):
            return False
        self._event = record(self._event, self.last)
        return True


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
