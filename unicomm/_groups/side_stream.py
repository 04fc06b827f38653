"""Started calls on a device. The caller's thread queues them, on a stream beside its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from .._contracts.framework import Framework
from .._contracts.overlap import Streams
from .._contracts.spec import Device
from .._system.outcome import Outcome
from .work import MadeWork, Work

T = TypeVar("T")

_PLAIN_VALUES = (int, float, str, type(None))


def leaves(values: Iterable[Any]) -> list[Any]:
    """What may hold memory in nested tuples and lists: tensors, and objects such as handles."""
    found = []
    for value in values:
        if isinstance(value, (tuple, list)):
            found += leaves(value)
        elif not isinstance(value, _PLAIN_VALUES):
            found.append(value)
    return found


class SideStream:
    """A caching allocator reuses freed memory at once, on the stream that it was allocated for.

    So whatever crosses to or from this stream is reported to the allocator, or else kept alive.
    Both use the caller's stream again later, which a borrowed one may not live to see. A collective
    that is started from such a stream therefore runs on it. Messages allocate no result.
    """

    def __init__(
        self, framework: Framework, device: Device, streams: Streams, is_for_messages: bool
    ) -> None:
        self.framework, self.device, self.streams = framework, device, streams
        self._is_for_messages = is_for_messages
        self.stream = streams.new()
        #: By work: the operands that the allocator does not know to be in use.
        self.kept: dict[QueuedWork[Any], list[Any]] = {}
        #: The raw handle of the stream from which a call was last started, and that stream.
        self._last_origin: tuple[int, Any] | None = None

    def start(self, call: Callable[[], T], operands: Sequence[Any]) -> Work[T]:
        streams = self.streams
        origin, origin_id = streams.current(), self.framework.stream(self.device)
        is_captured = streams.is_capturing()
        if not (is_captured or self._is_for_messages) and streams.is_borrowed():
            return self._make_on(origin, call, origin_id)
        streams.follow(self.stream, origin)
        if not is_captured:  # a capture may neither ask about an event nor wait for an outer one
            self._release_finished()
            if not self._is_for_messages:
                self._follow_last_origin(origin_id, origin)
        unprotected = self.protect(operands, self.stream)
        try:
            made = streams.call_on(self.stream, origin, lambda: MadeWork(call))
        except BaseException:
            # There will be no work to wait for, and a capture cannot end with a stream astray.
            streams.follow(origin, self.stream)
            raise
        work = QueuedWork(self, made, origin_id, is_captured)
        if unprotected:
            self.kept[work] = unprotected
        return work

    def protect(self, values: Sequence[Any], stream: Any) -> list[Any]:
        """Reports the stream's use of the values. Returns those for which it could not."""
        kind, protect = self.framework.tensor_type, self.streams.protect
        return [v for v in values if not (isinstance(v, kind) and protect(v, stream))]

    def _make_on(self, origin: Any, call: Callable[[], T], origin_id: int) -> Work[T]:
        """In order with this stream's calls, but on the caller's."""
        self.streams.follow(origin, self.stream)
        made = MadeWork(call)
        self.streams.follow(self.stream, origin)
        return QueuedWork(self, made, origin_id, is_captured=False)

    def _release_finished(self) -> None:
        for work in [*self.kept]:
            if not (work.is_captured or work.done()):
                return
            self.kept.pop(work, None)

    def _follow_last_origin(self, origin_id: int, origin: Any) -> None:
        """That stream may still read a freed handle's tensors, whose memory this one reuses."""
        last, self._last_origin = self._last_origin, (origin_id, origin)
        if last and last[0] != origin_id:
            self.streams.follow(self.stream, last[1])


class QueuedWork(Work[T]):
    """A call that ends where its side stream now ends."""

    def __init__(
        self, side: SideStream, made: MadeWork[T], origin_id: int, is_captured: bool
    ) -> None:
        self._side, self._made, self._origin_id = side, made, origin_id
        self.is_captured = is_captured
        self._end = side.streams.mark(side.stream)

    @property
    def outcome(self) -> Outcome[T]:
        return self._made.outcome

    def on_its_stream(self, step: Callable[[], object]) -> None:
        streams = self._side.streams
        streams.call_on(self._side.stream, streams.current(), step)

    def _wait(self) -> T:
        side, streams = self._side, self._side.streams
        current = streams.current()
        if not self.is_captured or streams.is_capturing():  # else the event went with its capture
            streams.hold(current, self._end)
        if self in side.kept and self._is_on_origin():
            side.kept.pop(self, None)
        result = self._made.wait()
        if result is not None and not self._is_on_borrowed_origin():
            side.protect(leaves([result]), current)
        return result

    def _is_on_origin(self) -> bool:
        return self._side.framework.stream(self._side.device) == self._origin_id

    def _is_on_borrowed_origin(self) -> bool:
        """There the result is that stream's own memory, or else the caller's."""
        return not self.is_captured and self._side.streams.is_borrowed() and self._is_on_origin()

    def _done(self) -> bool:
        return not self.is_captured and self._side.streams.is_reached(self._end)


class SideStreams:
    """A group's: one for its collectives, and one for its messages with each peer."""

    def __init__(self) -> None:
        self._streams: dict[tuple[Framework, Device, int | None], SideStream] = {}

    def start(
        self,
        framework: Framework,
        device: Device,
        call: Callable[[], T],
        operands: Sequence[Any],
        peer: int | None = None,
    ) -> Work[T]:
        key = framework, device, peer
        if (side := self._streams.get(key)) is None:
            if (streams := framework.streams(device)) is None:
                return MadeWork(call)
            new = SideStream(framework, device, streams, is_for_messages=peer is not None)
            side = self._streams.setdefault(key, new)
        return side.start(call, operands)

    def close(self) -> None:
        """Once the device has finished."""
        while self._streams:
            self._streams.popitem()[1].kept.clear()
