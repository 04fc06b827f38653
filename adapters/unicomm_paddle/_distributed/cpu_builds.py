"""What Fleet takes for granted because it has only ever run on accelerators."""

from __future__ import annotations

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


def _broadcast_inputs(topology: Any, *inputs: Any, **named: Any) -> Any:
    if paddle.get_device() != "cpu":
        return _private.broadcast_inputs(topology, *inputs, **named)
    place = paddle.CPUPlace()
    return tuple(
        _private.broadcast_nested(topology, "cpu", place, data) for data in (inputs, named)
    )
