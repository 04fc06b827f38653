"""Started calls on a device. The caller's thread queues them, on a stream beside its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._contracts.framework import Framework
from .._contracts.overlap import Streams
from .._contracts.spec import Device
from .operands import leaves

T = TypeVar("T")


class SideStream:
    """A caching allocator reuses freed memory at once, on the stream that it was allocated for.

    So whatever crosses to or from this stream is reported to the allocator, or else kept alive.
    Both use the caller's stream again later, which a borrowed one may not live to see. A call with
    results that is started from such a stream therefore runs on it.

    In a capture, torch would not reuse reported memory until the graph is complete. So there the
    operands are kept until `wait`, and later calls follow the streams that have read the results.
    """

    def __init__(
        self, framework: Framework, device: Device, streams: Streams, has_results: bool = True
    ) -> None:
        """`has_results` says whether its calls allocate memory that they hand to the caller."""
        self.framework, self.device, self.streams = framework, device, streams
        self._has_results = has_results
        self.stream = streams.new()
        #: The operands that the allocator does not know to be in use, by the end of their call.
        self.kept: dict[Place, list[Any]] = {}
        #: By raw handle: the streams that have waited for results in a capture.
        self.readers: dict[int, Any] = {}
        #: The stream from which a call with results was last started, and its raw handle.
        self.last_origin: Any = None
        self.last_origin_id: int | None = None

    def start(
        self, call: Callable[[], T], operands: Sequence[Any], after: Any = None
    ) -> tuple[T, Place]:
        """Makes the call behind the current stream, or the event `after`. Gives its result.

        The place must be marked once the call's work is in the stream.
        """
        streams, stream = self.streams, self.stream
        origin, is_captured = streams.current(), streams.is_capturing()
        # A message may be queued by another thread than its caller's, whose stream says nothing.
        origin_id = self.framework.stream(self.device) if self._has_results else None
        is_elsewhere = origin_id != self.last_origin_id and not is_captured
        if is_elsewhere and streams.is_borrowed():
            return self._make_on(origin, origin_id, call, after)
        if after is None:
            streams.follow(stream, origin)
        else:
            streams.hold(stream, after)
        if is_captured:  # it may neither ask about an event nor wait for an outer one
            self._follow_readers(origin, origin_id if after is None else None)
            kept = [*operands]
        else:
            if is_elsewhere:
                self._follow_last_origin(origin, origin_id)
            if self.kept:
                self._release_finished()
            kept = self.protect(operands, stream)
        try:
            result = streams.call_on(stream, origin, call)
        except BaseException:
            # There will be no work to wait for, and a capture cannot end with a stream astray.
            streams.follow(origin, stream)
            raise
        place = Place(self, origin_id, is_captured)
        if kept:
            self.kept[place] = kept
        return result, place

    def call(self, step: Callable[[], T]) -> T:
        return self.streams.call_on(self.stream, self.streams.current(), step)

    def protect(self, values: Sequence[Any], stream: Any) -> list[Any]:
        """Reports the stream's use of the values. Returns those for which it could not."""
        kind, protect = self.framework.tensor_type, self.streams.protect
        return [v for v in values if not (isinstance(v, kind) and protect(v, stream))]

    def _make_on(
        self, origin: Any, origin_id: int | None, call: Callable[[], T], after: Any
    ) -> tuple[T, Place]:
        """In order with this stream's calls, but on the caller's."""
        if after is not None:
            self.streams.hold(origin, after)
        self.streams.follow(origin, self.stream)
        result = call()
        self.streams.follow(self.stream, origin)
        return result, Place(self, origin_id, is_captured=False, is_borrowed=True)

    def _release_finished(self) -> None:
        for place in [*self.kept]:
            if not (place.is_captured or place.is_reached()):
                return
            self.kept.pop(place, None)

    def _follow_last_origin(self, origin: Any, origin_id: int | None) -> None:
        """That stream may still read a freed handle's tensors, whose memory this one reuses."""
        if self.last_origin_id is not None:
            self.streams.follow(self.stream, self.last_origin)
        self.last_origin, self.last_origin_id = origin, origin_id

    def _follow_readers(self, origin: Any, followed: int | None) -> None:
        streams = self.streams
        for handle, reader in [*self.readers.items()]:
            if handle == followed:
                continue
            if streams.call_on(reader, origin, streams.is_capturing):
                streams.follow(self.stream, reader)
            else:
                self.readers.pop(handle, None)


class Place:
    """The end of a call in its side stream."""

    __slots__ = ("_event", "_is_borrowed", "_origin_id", "is_captured", "side")

    def __init__(
        self, side: SideStream, origin_id: int | None, is_captured: bool, is_borrowed: bool = False
    ) -> None:
        self.side, self._event = side, None
        self._origin_id, self.is_captured, self._is_borrowed = origin_id, is_captured, is_borrowed

    def mark(self) -> Place:
        self._event = self.side.streams.mark(self.side.stream)
        return self

    def is_reached(self) -> bool:
        is_known = self._event is not None and not self.is_captured
        return is_known and self.side.streams.is_reached(self._event)

    def join(self, result: Any) -> None:
        """Makes the current stream wait for the call, and lets it use the result."""
        side = self.side
        streams, framework, current = side.streams, side.framework, side.streams.current()
        if self.is_captured and not streams.is_capturing():  # the event went with its capture
            side.kept.pop(self, None)
            side.protect(leaves([result]), current)
            return
        streams.hold(current, self._event)
        if self._origin_id is None:
            return
        current_id = framework.stream(side.device)
        if current_id == self._origin_id:
            side.kept.pop(self, None)
            if self._is_borrowed:  # the result is that stream's own memory
                return
        if result is None:
            return
        results = leaves([result])
        if self.is_captured and not streams.is_borrowed():
            side.readers[current_id] = current
            # A backward pass allocates on the side stream too, and follows no reader.
            kind = framework.tensor_type
            results = [r for r in results if isinstance(r, kind) and framework.needs_grad([r])]
        side.protect(results, current)
