"""Paddle's tensors, as the shared process group handles them."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

import paddle

from _unicomm_shared.process_group import Toolkit
from unicomm.plugin import Device, Streams, Tensor

from .. import _private
from .._framework import Paddle, _place, _without_amp
from .._overlap import MessageStreams

_new_tensor = functools.partial(paddle._C_ops.empty, [0], paddle.uint8, paddle.CPUPlace())


def alias(tensor: Tensor) -> Tensor:
    """The same memory under a tensor of which autograd knows nothing, as in Paddle's own groups.

    `detach` shares the count of writes, and loses the memory when Fleet frees the original's.
    """
    if not isinstance(tensor, paddle.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if not tensor.is_dense() or tensor.is_dist() or not tensor.data_ptr():
        return tensor.detach()  # it is empty, or the call will refuse it
    other = _new_tensor()
    _private.share_storage(other.get_tensor(), tensor.get_tensor())
    return other


class _PaddleToolkit(Toolkit):
    def unrecorded(self) -> AbstractContextManager[Any]:
        return _without_amp()  # the tensors are aliases, which have no gradients

    def to_host(self, tensor: Tensor) -> Tensor:
        return self.framework.dense(tensor).cpu()

    def from_host(self, target: Tensor, source: Tensor) -> None:
        self.framework.copy(target, source.to(target.place))

    def streams(self, device: Device) -> Streams | None:
        return MessageStreams(_place(device))

    def flat(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == 1 else super().flat(tensor)


TOOLKIT = _PaddleToolkit(Paddle())
