"""What a framework provides so that a started op can run beside its caller."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .spec import Tensor

T = TypeVar("T")


class ThreadState:
    """The modes that a thread had when it started an op on CPU tensors. This one has none."""

    #: Whether tensors for the backward pass must be saved on that thread, before it goes on.
    saves_in_order = False

    def run(self, call: Callable[[], T]) -> T:
        """Makes the call under those modes, on any thread, as if it had been made at the start."""
        return call()

    def finish(self) -> None:
        """Runs on the thread that waits, each time before it gets the result."""


class StreamCalls(NamedTuple):
    """What `Streams` does, as compiled functions. With them a repeated start runs natively."""

    #: Gives the current stream's raw handle.
    current_id: Callable[[], int]
    #: Functions, each with the object that it gives outside a capture, with this device current.
    probes: tuple[tuple[Callable[[], object], object], ...]
    #: Gives the function that makes a stream the current one.
    switch_to: Callable[[Any], Callable[[], object]]
    new_event: Callable[[], Any]
    #: Each takes an event and a stream.
    record: Callable[[Any, Any], object]
    hold: Callable[[Any, Any], object]
    query: Callable[[Any], bool]
    #: Takes a dense tensor and a stream, and never declines.
    protect: Callable[[Tensor, Any], object]


class Streams(ABC):
    """The streams and events of one device, as the framework's own objects."""

    #: The fields of `StreamCalls`, if the framework has them.
    _calls: tuple[Any, ...] | None = None

    @abstractmethod
    def new(self) -> Any:
        """A stream of high priority."""

    @abstractmethod
    def current(self) -> Any:
        """The stream on which the framework now queues work."""

    @abstractmethod
    def call_on(self, stream: Any, current: Any, call: Callable[[], T]) -> T:
        """Makes the call with `stream` in the place of `current`."""

    @abstractmethod
    def mark(self, stream: Any) -> Any:
        """An event at the present end of the stream."""

    def hold(self, stream: Any, event: Any) -> None:
        """Makes the stream wait for the event."""
        stream.wait_event(event)

    def follow(self, stream: Any, other: Any) -> None:
        """Makes the stream wait for the present end of the other."""
        self.hold(stream, self.mark(other))

    def is_reached(self, event: Any) -> bool:
        """Whether the device has passed the event. It must not block."""
        return bool(event.query())

    def is_borrowed(self) -> bool:
        """Whether the current stream may be destroyed while the object from `current` lives."""
        return False

    def is_capturing(self) -> bool:
        """Whether the current stream's work goes into a graph."""
        return False

    def protect(self, tensor: Tensor, stream: Any) -> bool:
        """Tells the allocator that the stream uses the tensor. False if it cannot be told."""
        return False
