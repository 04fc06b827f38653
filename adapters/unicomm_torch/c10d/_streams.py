"""Streams for messages, which may be queued later and by another thread than the caller's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from unicomm.plugin import Tensor


class Mark(NamedTuple):
    """A place in a stream's queue."""

    stream: Any
    event: Any

    def hold_current_stream(self) -> None:
        torch.cuda.current_stream(self.stream.device).wait_event(self.event)

    def is_reached(self) -> bool:
        return bool(self.event.query())

    def on_its_stream(self) -> Any:
        return torch.cuda.stream(self.stream)


def mark(device: Any) -> Mark:
    stream = torch.cuda.current_stream(device)
    return Mark(stream, stream.record_event())


def side_stream(device: Any) -> Any:
    """torch deals streams from small pools. A program's own come from the ordinary one."""
    return torch.cuda.Stream(device, priority=-1)


def run_on(stream: Any, after: Mark, tensors: Sequence[Tensor], job: Callable[[], Any]) -> Mark:
    with torch.cuda.stream(stream):
        after.hold_current_stream()
        job()
        for tensor in tensors:
            if not tensor.is_sparse:
                tensor.record_stream(stream)  # the caller may free it before it waits
        return mark(stream.device)
