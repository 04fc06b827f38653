"""The `previous_event` of the DeepEP hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def wait_for(op: str, event: Any, kinds: tuple[type, ...], wait: Callable[[Any], None]) -> None:
    """Holds the current stream until DeepEP's EventOverlap, or an event of these `kinds`."""
    if isinstance(event, kinds):
        wait(event)
    elif hasattr(event, "current_stream_wait"):
        if event.event is not None:  # it is None after a call that was not asynchronous
            event.current_stream_wait()
    elif not isinstance(event, bool | None):  # newer callers have async_finish in this position
        raise TypeError(f"{op}: previous_event must be an event or None, not {event!r}")
