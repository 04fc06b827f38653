"""The events by which DeepEP's callers order their work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unicomm.plugin import Streams, Tensor, Work, framework_of


class Event:
    """A point in a device's stream, or the end of a group's asynchronous calls up to a work."""

    def __init__(
        self,
        streams: Streams | None = None,
        stream: Any = None,
        work: Work[Any] | None = None,
        group: object = None,
    ) -> None:
        """Without a `stream` or a `work`, it marks the current stream."""
        self.streams, self._work, self.group = streams, work, group
        if streams and work is None:
            self._mark = streams.mark(streams.current() if stream is None else stream)

    def current_stream_wait(self) -> None:
        """On CPU, this thread waits."""
        if self._work:
            self._work.wait()
        elif self.streams:
            self.streams.hold(self.streams.current(), self._mark)

    def mark(self) -> Any:
        """On a device: the framework's event for this point, or for a later one of its stream."""
        assert self.streams
        return self.streams.mark(self.stream()) if self._work else self._mark

    def stream(self) -> Any:
        """That of the work, on a device."""
        streams, found = self.streams, list[Any]()
        assert streams
        assert self._work
        self._work.on_its_stream(lambda: found.append(streams.current()))
        return found[0]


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
