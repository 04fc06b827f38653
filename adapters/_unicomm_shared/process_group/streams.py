"""Streams for messages, which may be queued later and by another thread than the caller's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from unicomm.plugin import Streams

T = TypeVar("T")


class Mark(NamedTuple):
    """A place in a stream's queue."""

    streams: Streams
    stream: Any
    event: Any

    def hold_current_stream(self) -> None:
        self.streams.hold(self.streams.current(), self.event)

    def is_reached(self) -> bool:
        return self.streams.is_reached(self.event)

    def on_its_stream(self, call: Callable[[], T]) -> T:
        return self.streams.call_on(self.stream, self.streams.current(), call)

    def then(self, stream: Any, call: Callable[[], T]) -> T:
        """Makes the call on another stream, which first waits for this place."""
        self.streams.hold(stream, self.event)
        return self.streams.call_on(stream, self.streams.current(), call)


def mark(streams: Streams, stream: Any = None) -> Mark:
    """The present end of the stream, or of the current one."""
    stream = streams.current() if stream is None else stream
    return Mark(streams, stream, streams.mark(stream))
