"""Keeps a connection's work in the order of its calls, whichever streams they use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable


class StreamOrder(ABC):
    """When the stream changes, the new one waits for the end of the old one.

    A stream that is not permanent, as none of Paddle's is, may have been destroyed by then. So its
    end is marked at the end of every call. A subclass has one event, and the device's functions.
    """

    def __init__(self) -> None:
        #: The latest call's stream, if it is permanent. A call on it has nothing to wait for.
        self.last: int | None = None
        #: Else that stream, while the call runs.
        self.borrowed: int | None = None
        #: Whether the event marks the end of the latest call, and in which capture.
        self.is_marked = False
        self.marked_in: Hashable = None

    def enter(self, stream: int, is_permanent: bool) -> Hashable:
        """Before a call queues its work on another stream than `last`. Gives its capture."""
        # An event cannot cross into or out of a capture. There the caller orders the work.
        capture = self.capture_of(stream)
        if self.last is not None and self.capture_of(self.last) == capture:
            self.record(self.last)
            self.hold(stream)
        elif self.is_marked and self.marked_in == capture:
            self.hold(stream)
        self.last, self.borrowed = (stream, None) if is_permanent else (None, stream)
        self.is_marked = False
        return capture

    def leave(self, stream: int) -> None:
        """After a call on the `borrowed` stream."""
        self.record(stream)
        self.is_marked, self.marked_in, self.borrowed = True, self.capture_of(stream), None

    @abstractmethod
    def capture_of(self, stream: int) -> Hashable:
        """What stands for the capture that the stream is part of, or None."""

    @abstractmethod
    def record(self, stream: int) -> None:
        """Moves the event to the present end of the stream."""

    @abstractmethod
    def hold(self, stream: int) -> None:
        """Makes the stream wait for the event."""
