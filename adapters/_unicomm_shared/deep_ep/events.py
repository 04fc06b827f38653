"""The events by which DeepEP's callers order their work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from unicomm.plugin import Streams, Tensor, framework_of


class Event:
    """A point in a device's stream, or the end of some calls on CPU tensors."""

    def __init__(
        self,
        streams: Streams | None = None,
        stream: Any = None,
        waits: Sequence[Callable[[], object]] = (),
        source: object = None,
    ) -> None:
        """Without a `stream`, it marks the current one. `source` is the queue of the calls."""
        self.streams, self._waits, self.source = streams, waits, source
        if streams:
            self.mark = streams.mark(streams.current() if stream is None else stream)

    def current_stream_wait(self) -> None:
        self.hold(self.streams and self.streams.current())

    def hold(self, stream: Any) -> None:
        """Makes the stream wait, or this thread if the event is of calls on CPU tensors."""
        for wait in self._waits:
            wait()
        if self.streams:
            self.streams.hold(stream, self.mark)


class EventOverlap:
    """An event, or None after a call that was not asynchronous. A `with` block ends by waiting."""

    def __init__(self, event: Event | None = None, extra_tensors: Any = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._releases_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """It returns what the registered hook does."""
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if release_handle:
            self.event = None
        return hook() if hook else None

    def wait(self) -> Any:
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        if self.hook_after_wait:
            raise RuntimeError("register_hook_after_wait: the event already has a hook")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *exception: object) -> None:
        releases, self._releases_on_exit = self._releases_on_exit, False
        self.current_stream_wait(releases)


def streams_of(tensor: Tensor) -> Streams | None:
    """Those of the tensor's device, if it has any."""
    framework = framework_of(tensor)
    if framework is None or (device := framework.device(tensor)).type == "cpu":
        return None
    return framework.streams(device)
