"""What Fleet takes for granted because it has only ever run on accelerators."""

from __future__ import annotations

import sys
from typing import Any

import paddle

from .. import _private

_FIRST_NCCL_THAT_AVERAGES = 21000


def complete() -> None:
    # Without these, Paddle would average by scaling the caller's input in place.
    _private.nccl_version.supply(lambda: _FIRST_NCCL_THAT_AVERAGES)
    _private.can_average.replace(lambda: True)
    _private.device_id.supply(0)
    _private.broadcast_inputs.replace(_broadcast_inputs)
    if paddle.get_device() == "cpu":
        _private.to_gpu.replace(_to_gpu)


def _broadcast_inputs(topology: Any, *inputs: Any, **named: Any) -> Any:
    if paddle.get_device() != "cpu":
        return _private.broadcast_inputs(topology, *inputs, **named)
    place = paddle.CPUPlace()
    return tuple(
        _private.broadcast_nested(topology, "cpu", place, data) for data in (inputs, named)
    )


def _to_gpu(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if caller.startswith(_private.CHECKPOINT_MODULES) and paddle.get_device() == "cpu":
        return tensor
    return _private.to_gpu(tensor, *args, **kwargs)
