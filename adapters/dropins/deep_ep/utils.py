"""The events, where DeepEP's callers look for them."""

from __future__ import annotations

import torch

from _unicomm_shared.deep_ep.events import Event, EventOverlap, streams_of
from unicomm.plugin import Tensor

__all__ = ["EventHandle", "EventOverlap"]


class EventHandle(Event):
    """The present end of the current stream."""

    def __init__(self) -> None:
        super().__init__(streams_of(_probe()))


def _probe() -> Tensor:
    """A tensor on the current accelerator, or on the CPU if the program has not started one."""
    accelerator = torch.accelerator.current_accelerator()
    is_started = accelerator and torch.get_device_module(accelerator).is_initialized()
    return torch.empty(0, device=accelerator if is_started else "cpu")
