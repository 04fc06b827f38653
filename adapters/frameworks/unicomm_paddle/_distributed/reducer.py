"""Averages DataParallel's gradients, a bucket at a time, while the backward pass goes on.

Buckets start in one order on all ranks. One that waits for an unused parameter starts when the pass
ends, so nothing needs to search the graph for those.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import paddle

import unicomm as uc
from unicomm.plugin import DType, Tensor, reraise_interrupt

from .. import _backward, _private
from .._framework import _without_amp
from .process_group import ProcessGroup
from .task import Task
from .toolkit import TOOLKIT, alias

_framework = TOOLKIT.framework
_FLOAT32 = DType("float32", 4)


class _Bucket:
    """Dense gradients of one dtype, and after them a flag for each: whether a rank has it."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters

    def start(self, group: ProcessGroup) -> None:
        grads, first = [*map(_backward.gradient, self.parameters)], self.parameters[0]
        if any(grad is not None and not grad.is_dense() for grad in grads):
            raise uc.UnsupportedError(
                "DataParallel: only a sparse Embedding may have sparse gradients"
            )
        dtype = self._dtype()
        flags = paddle.to_tensor([float(grad is not None) for grad in grads], place=first.place)
        parts = [
            _framework.zeros(_framework.spec(parameter)) if grad is None else alias(grad)
            for parameter, grad in zip(self.parameters, grads, strict=True)
        ]
        with _without_amp():
            self._flat = TOOLKIT.join([_framework.cast(part, dtype) for part in (*parts, flags)])
        self._task: Task = group.all_reduce(self._flat, _private.reduce_ops.original.AVG)

    def finish(self, group: ProcessGroup) -> None:
        self._task.wait()
        flat, start = vars(self).pop("_flat"), 0
        for index, parameter in enumerate(self.parameters):
            end = start + TOOLKIT.count(parameter)
            mean, start = _framework.reshape(flat[start:end], parameter.shape), end
            if (grad := _backward.gradient(parameter)) is None:
                if not flat[index - len(self.parameters)].item():
                    continue  # the optimizer must skip it
                grad = _backward.new_gradient(parameter)
            _framework.copy(alias(grad), _framework.cast(mean, _framework.spec(grad).dtype))

    def _dtype(self) -> DType:
        """Not the gradients' own: Paddle may have widened those on only some ranks so far."""
        own = _framework.spec(self.parameters[0]).dtype
        is_widened = _private.amp_state().use_master_grad or any(
            hasattr(parameter, "main_grad") for parameter in self.parameters
        )
        return _FLOAT32 if is_widened and own.itemsize < _FLOAT32.itemsize else own


class _SparseBucket(_Bucket):
    """The rows of one Embedding. Their number differs between ranks, so nothing can start early."""

    def start(self, group: ProcessGroup) -> None:
        pass

    def finish(self, group: ProcessGroup) -> None:
        (parameter,) = self.parameters
        grad = _private.gradient(parameter)
        has_rows = grad is not None and grad.is_selected_rows()
        own = grad.rows() if has_rows else []
        counts = _gathered(
            group, paddle.to_tensor([len(own) if has_rows else -1]), [1] * group.size()
        )
        if min(counts := counts.tolist()) < 0:
            raise uc.UnsupportedError(
                f"DataParallel: {parameter.name} belongs to a sparse Embedding, "
                "so it needs a sparse gradient on every rank"
            )
        sparse = grad.value().get_selected_rows()
        values = _gathered(group, paddle.Tensor(sparse.get_tensor()), counts) / group.size()
        sparse.set_rows(_gathered(group, paddle.to_tensor(own, "int64"), counts).tolist())
        _private.share_storage(sparse.get_tensor(), values.get_tensor())


def _gathered(group: ProcessGroup, x: Tensor, rows: Sequence[int]) -> Tensor:
    parts = [paddle.empty([count, *x.shape[1:]], x.dtype, device=x.place) for count in rows]
    group.all_gather(parts, x, True)
    return paddle.concat(parts)


class Reducer:
    """It has the arguments of Paddle's own. DataParallel has left out the `no_sync` parameters."""

    _made = 0

    def __init__(
        self,
        parameters: Sequence[Tensor],
        buckets: Sequence[Sequence[int]],
        is_sparse: Sequence[bool],
        group: ProcessGroup,
        bucket_bytes: Sequence[int],
        find_unused_parameters: bool,
    ) -> None:
        self._number = Reducer._made = Reducer._made + 1
        self._group, self._parameters, self._members = group, parameters, buckets
        self._buckets = [
            (_SparseBucket if is_sparse[members[0]] else _Bucket)([parameters[i] for i in members])
            for members in buckets
        ]
        self.reset()
        # Paddle cannot remove these hooks, and its collector cannot see what they hold.
        for bucket, members in enumerate(buckets):
            for index in members:
                hook = functools.partial(_on_gradient, weakref.ref(self), bucket, index)
                _private.after_accumulation(parameters[index], hook)

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        """DataParallel calls it after each forward pass outside `no_sync`."""
        self._is_armed = True

    def reset(self) -> None:
        self._is_armed, self._started = False, 0
        self._error: Exception | None = None
        #: By bucket, the parameters that have had no gradient in this pass.
        self._awaited = [set(members) for members in self._members]

    def on_gradient(self, bucket: int, index: int) -> None:
        ending = _backward.Ending(self._number, self.finish, self.reset)
        if not self._is_armed or self._error or not _backward.end_with(ending):
            return
        try:
            self._take(bucket, index)
        except Exception as error:  # from a hook, it would reach the program as a SystemError
            reraise_interrupt(error)
            self._error = error

    def finish(self) -> None:
        if self._error:
            raise self._error
        while self._started < len(self._buckets):
            self._start_next()
        for bucket in self._buckets:
            bucket.finish(self._group)

    def _take(self, bucket: int, index: int) -> None:
        if bucket < self._started:
            raise RuntimeError(
                f"DataParallel: {self._parameters[index].name} got a second gradient after its "
                "first was sent, as happens when recomputed blocks share it. Run the step under "
                "no_sync(), and then call fused_allreduce_gradients."
            )
        self._awaited[bucket].discard(index)
        while self._started < len(self._buckets) and not self._awaited[self._started]:
            self._start_next()

    def _start_next(self) -> None:
        self._buckets[self._started].start(self._group)
        self._started += 1


def _on_gradient(reference: weakref.ref[Reducer], bucket: int, index: int) -> None:
    if reducer := reference():
        reducer.on_gradient(bucket, index)
