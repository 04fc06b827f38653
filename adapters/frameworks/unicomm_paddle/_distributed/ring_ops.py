"""Stand-ins for the ops of Fleet's tensor-parallel layers, which find their group in C++.

Paddle calls a group's id its ring. As in Fleet, all ranks share one loss, so the gradient of a sum
over ranks is each term's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

import unicomm as uc
from unicomm.plugin import Tensor

from .. import _private
from .._autograd import Function, last_derivative
from .._framework import _without_amp
from .._to_static import refuse_static_graph
from .process_group import ProcessGroup
from .task import wait_for_tasks_on
from .toolkit import TOOLKIT

Step = Callable[[ProcessGroup, Tensor], Tensor]


def replace() -> None:
    _private.c_identity.replace(_c_identity)
    _private.legacy_c_identity.replace(_legacy_c_identity)
    _private.c_concat.replace(_c_concat)
    _private.c_split_layer.replace(_Split)
    _private.c_softmax_with_cross_entropy.replace(_cross_entropy)
    _private.all_reduce_in_place.replace(_all_reduce_in_place)
    _private.sync_calc_stream.replace(_sync_calc_stream)
    _private.sync_comm_stream.replace(_sync_comm_stream)


def _group(ring: int) -> ProcessGroup:
    refuse_static_graph()
    group = paddle.distributed.get_group(ring)
    if group is None or group.process_group is None:
        raise ValueError(f"this rank is in no group with the id {ring}")
    return group.process_group  # type: ignore[no-any-return]


class _Paired(Function):
    """A step, and the one that gives its gradient."""

    @staticmethod
    def forward(ctx: Any, forward: Step, backward: Step, group: ProcessGroup, x: Tensor) -> Tensor:
        ctx.step = functools.partial(backward, group)
        return forward(group, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return last_derivative(lambda: [ctx.step(grad)], grad)


def _copy(group: ProcessGroup, x: Tensor) -> Tensor:
    return x.clone()


def _sum(group: ProcessGroup, x: Tensor) -> Tensor:
    total = x.clone()
    group.all_reduce_on_calc_stream(total)
    return total


def _join_columns(group: ProcessGroup, x: Tensor) -> Tensor:
    parts = [paddle.empty_like(x) for _ in range(group.size())]
    group.all_gather_on_calc_stream(parts, x)
    with _without_amp():
        return paddle.concat(parts, -1)


def _own_columns(group: ProcessGroup, x: Tensor) -> Tensor:
    each, rest = divmod(x.shape[-1], group.size())
    if rest:
        raise ValueError(f"{x.shape[-1]} columns do not split among {group.size()} ranks")
    return x[..., group.rank() * each : (group.rank() + 1) * each].clone()


def _c_identity(x: Tensor, ring: int, *flags: bool) -> Tensor:
    return _Paired.apply(_copy, _sum, _group(ring), x)


def _legacy_c_identity(x: Tensor, *names_and_values: Any) -> Tensor:
    return _c_identity(x, names_and_values[names_and_values.index("ring_id") + 1])


def _c_concat(x: Tensor, rank: int, size: int, ring: int, *flags: bool) -> Tensor:
    return _Paired.apply(_join_columns, _own_columns, _group(ring), x)


class _Split:
    """Replaces the whole layer, whose backward pass joins rows where the forward cut columns."""

    @staticmethod
    def apply(x: Tensor, group: Any, rank: int, size: int) -> Tensor:
        return _Paired.apply(_own_columns, _join_columns, _group(group.id if group else 0), x)


def _cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, ring: int, rank: int, size: int
) -> tuple[Tensor, Tensor]:
    """This rank's part of the softmax, and the loss. A label beyond the classes gives NaN."""
    group, classes = _group(ring), logits.shape[-1]
    if labels.shape[-1] != 1:
        if group.native is None:
            raise uc.UnsupportedError("ParallelCrossEntropy: on CPU, a row takes only one label")
        arguments = logits, labels, ignore_index, ring, rank, size
        return _private.c_softmax_with_cross_entropy(*arguments)  # type: ignore[no-any-return]
    with _without_amp():
        wide = logits if logits.dtype == paddle.float64 else logits.astype("float32")
        largest = wide.detach().max(-1, keepdim=True)
        group.all_reduce_on_calc_stream(largest, _private.reduce_ops.original.MAX)
        shifted, labels = wide - largest, labels.astype("int64")
        powers, zeros = shifted.exp(), paddle.zeros_like(largest)
        own = labels - rank * classes
        index = own.clip(0, classes - 1)
        picked = paddle.where(own == index, shifted.take_along_axis(index, -1), zeros)
        terms = paddle.concat([powers.sum(-1, keepdim=True), picked], -1)
        total, target = _Paired.apply(_sum, _copy, group, terms).split(2, -1)
        is_class = (labels >= 0) & (labels < size * classes)
        loss = paddle.where(is_class, total.log() - target, zeros + float("nan"))
        loss = paddle.where(labels == ignore_index, zeros, loss)
        return (powers.detach() / total.detach()).astype(logits.dtype), loss.astype(logits.dtype)


def _all_reduce_in_place(x: Tensor, ring: int, op: int) -> Tensor:
    _group(ring).all_reduce_on_calc_stream(x, _private.reduce_ops(op))
    return x


def _sync_calc_stream(x: Tensor) -> Tensor:
    wait_for_tasks_on(x)
    framework = TOOLKIT.framework
    framework.tensor_ops(framework.device(x)).synchronize()
    return x


def _sync_comm_stream(tensors: list[Tensor], ring: int) -> list[Tensor]:
    _group(ring).wait_for_started()
    return [*map(_sync_calc_stream, tensors)]
