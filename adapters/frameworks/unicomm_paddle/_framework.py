from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from unicomm import UnsupportedError
from unicomm.plugin import (
    Device,
    DType,
    Framework,
    GradientNode,
    Spec,
    Streams,
    Tensor,
    TensorOps,
    ThreadState,
)

from ._autograd import Stack, differentiate
from ._overlap import PaddleStreams, PaddleThreadState, on_callers_stream, redirection
from ._to_static import NO_STATIC_GRAPHS

_core = paddle.base.core
_CPU = Device("cpu")
_has_views = functools.partial(_core.globals().__getitem__, "FLAGS_use_stride_kernel")


@functools.cache
def _dtype(native: Any) -> DType:
    return DType(native.name.lower(), _core.size_of_dtype(native))


@functools.cache
def _native(name: str) -> Any:
    return getattr(paddle.dtype, name.upper())


@functools.cache
def _device(place: Any) -> Device:
    if place.is_gpu_place():
        return Device("cuda", place.gpu_device_id())
    if place.is_custom_place():
        return Device(place.custom_device_type(), place.custom_device_id())
    if place.is_cpu_place() or place.is_cuda_pinned_place():
        return _CPU
    raise TypeError(f"is on {place}, which unicomm does not know")


@functools.cache
def _place(device: Device) -> Any:
    if device == _CPU:
        return paddle.CPUPlace()
    if device.type == "cuda":
        return paddle.CUDAPlace(device.ordinal)
    return paddle.CustomPlace(device.type, device.ordinal)


def _has_data(tensor: Tensor) -> bool:
    """A slice whose memory has been freed has its offset for an address."""
    return (address := tensor.data_ptr()) != 0 and address > tensor.offset  # type: ignore[no-any-return]


def _without_amp() -> contextlib.AbstractContextManager[Any]:
    if _core._get_amp_attrs()._amp_level == _core.AmpLevel.O0:
        return contextlib.nullcontext()
    return paddle.amp.auto_cast(enable=False)  # type: ignore[no-any-return]


class _AnyTensor(abc.ABC):  # noqa: B024
    """Also those of a static graph, so that `spec` can say what is wrong with them."""


_AnyTensor.register(paddle.Tensor)
_AnyTensor.register(paddle.pir.Value)


class Paddle(Framework):
    name = "paddle"
    tensor_type = _AnyTensor
    namespace = paddle
    openmp_library = paddle.base.libpaddle.__file__
    profiler_flag = vars(paddle.profiler.utils), "_is_profiler_used"

    def spec(self, tensor: Tensor) -> Spec:
        if not isinstance(tensor, paddle.Tensor):
            raise UnsupportedError(NO_STATIC_GRAPHS)
        if not _has_views():
            raise UnsupportedError(
                "Paddle tensors need FLAGS_use_stride_kernel=1. Without it slices are copies, "
                "and the results written to them would be lost."
            )
        if tensor.is_dist() or not tensor.is_dense():
            raise TypeError("is a sparse or distributed tensor, not a plain one")
        if 0 not in tensor.shape and not _has_data(tensor):
            raise TypeError("has no data")
        return Spec(tuple(tensor.shape), _dtype(tensor.dtype), _device(tensor.place))

    def key(self, tensor: Tensor) -> tuple[Any, ...]:
        plain = tensor.is_dense() and _has_data(tensor) and _has_views()
        return type(tensor), tuple(tensor.shape), tensor.dtype, tensor.place, plain

    def device(self, tensor: Tensor) -> Device:
        is_plain = isinstance(tensor, paddle.Tensor) and tensor.is_dense() and tensor.data_ptr()
        return _device(tensor.place) if is_plain else self.spec(tensor).device

    def dtype_name(self, dtype: object) -> str | None:
        return _dtype(dtype).name if isinstance(dtype, paddle.dtype) else None

    pointer = staticmethod(paddle.Tensor.data_ptr)
    is_dense = staticmethod(paddle.Tensor.is_contiguous)

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return [stride * tensor.element_size() for stride in tensor.strides]

    def alias(self, tensor: Tensor) -> Tensor:
        """A view, as Fleet's emptying of a tensor would also empty its `detach()`."""
        is_plain = tensor.is_dense() and not tensor.is_dist() and tensor._is_initialized()
        if not (is_plain and tensor.ndim and tensor.is_contiguous()) or self.needs_grad([tensor]):
            return tensor
        return self.reshape(tensor.detach(), tensor.shape)

    def empty(self, spec: Spec) -> Tensor:
        return paddle._C_ops.empty(list(spec.shape), _native(spec.dtype.name), _place(spec.device))

    def zeros(self, spec: Spec) -> Tensor:
        if not spec.numel:  # where a device borrows the CPU's kernel, an empty result stays there
            return self.empty(spec)
        return paddle.zeros(spec.shape, _native(spec.dtype.name), device=_place(spec.device))

    def from_ints(self, values: Sequence[int], device: Device) -> Tensor:
        return paddle.to_tensor(list(values), "int64", _place(device))

    def copy(self, target: Tensor, source: Tensor) -> None:
        if 0 in target.shape:
            return
        if _device(target.place) == _CPU:  # NumPy is faster here, and takes every dtype and stride
            np.copyto(self._raw(target), self._raw(source))
        elif target.place.is_custom_place() and not source.is_contiguous():
            # Ascend's strided copy queues a task for each element. `contiguous` does not, but it
            # cuts its tensor from the base, even through `detach`. So it gets a view of its own.
            view = paddle._C_ops.transpose(source.detach(), [*range(source.ndim)])
            target.detach().copy_(view.contiguous(), False)
        else:
            target.detach().copy_(source.detach(), False)

    def join_columns(self, matrix: Tensor, blocks: Sequence[Tensor]) -> None:
        if matrix.place.is_custom_place():  # as in `copy`
            self.copy(matrix, self.tensor_ops(_device(matrix.place)).concatenate(blocks, 1))
        else:
            super().join_columns(matrix, blocks)

    def _stack(self, tensors: Sequence[Tensor]) -> Tensor:
        with _without_amp():
            is_recorded = self.needs_grad(tensors)
            return Stack.apply(*tensors) if is_recorded else Stack.forward(None, *tensors)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        if 0 in shape:  # to Paddle, a 0 means "keep that dimension"
            return self.empty(self.spec(tensor).like(shape))
        if not shape or not tensor.shape:  # Paddle's reshape copies to and from 0-d
            return paddle.as_strided(tensor, shape, [1] * len(shape), tensor.offset)
        return paddle._C_ops.reshape(tensor, list(shape))

    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        native = _native(dtype.name)
        if tensor.dtype == native:
            return tensor
        if 0 in tensor.shape:  # as in `zeros`
            return self.empty(self.spec(tensor).like(dtype=dtype))
        return paddle._C_ops.cast(tensor, native)

    def transpose(self, matrix: Tensor) -> Tensor:
        return paddle._C_ops.transpose(matrix, [1, 0])

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        if 0 in out.shape:
            return
        dtype = _dtype(a.dtype)
        if a.dtype != out.dtype or _device(a.place) == _CPU:  # the CPU has no 16-bit arithmetic
            dtype = _wide(a, out)
        # A transposed view would be copied; the GEMM can read its base instead.
        flips = [not t.is_contiguous() and self.transpose(t).is_contiguous() for t in (a, b)]
        with _without_amp(), on_callers_stream():
            a, b = (
                self.cast(self.dense(self.transpose(t) if flip else t), dtype)
                for t, flip in zip((a, b), flips, strict=True)
            )
            # A kernel that is borrowed from the CPU gives `out` new memory instead of filling it.
            if bias is None and out.dtype == a.dtype and not out.place.is_custom_place():
                paddle.matmul(a, b, *flips, out=out)
                return
            product = paddle.matmul(a, b, *flips)
            if bias is not None:
                product.add_(self.cast(bias, dtype))
            self.copy(out, self.cast(product, _dtype(out.dtype)))

    def add_to(self, target: Tensor, addend: Tensor) -> None:
        wide = _wide(target, addend)
        with _without_amp():
            total = self.cast(target, wide) + self.cast(addend, wide)
            self.copy(target, self.cast(total, _dtype(target.dtype)))

    def stream(self, device: Device) -> int:
        stream = (redirection.stream or paddle.device.current_stream(_place(device))).stream_base
        return int(stream.cuda_stream if device.type == "cuda" else stream.raw_stream)

    def streams(self, device: Device) -> Streams | None:
        # A custom device's allocator need not follow the current stream.
        return PaddleStreams(_place(device)) if device.type == "cuda" else None

    def thread_state(self, inputs: Sequence[Tensor]) -> ThreadState:
        return PaddleThreadState()

    def wrap(self, memory: Any, spec: Spec) -> Tensor:
        return paddle.from_dlpack(memory).view(_native(spec.dtype.name)).view(list(spec.shape))

    def mark_written(self, tensor: Tensor) -> None:
        tensor._bump_inplace_version()

    def begin_span(self, name: str) -> Callable[[], object]:
        span = paddle.profiler.RecordEvent(name)
        span.begin()
        return span.end  # type: ignore[no-any-return]

    def needs_grad(self, tensors: Sequence[Tensor]) -> bool:
        return not all(t.stop_gradient for t in tensors) and paddle.is_grad_enabled()

    def differentiate(self, node: GradientNode, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return differentiate(self, node, inputs)

    def tensor_ops(self, device: Device) -> TensorOps:
        from ._tensor_ops import PaddleOps

        return PaddleOps(device)

    def _raw(self, tensor: Tensor) -> Any:
        size = tensor.element_size()
        interface = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(self.strides(tensor)),
            "typestr": f"=u{size}" if size <= 8 else f"|V{size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def _wide(*tensors: Tensor) -> DType:
    is_double = any(tensor.dtype == paddle.float64 for tensor in tensors)
    return _dtype(paddle.float64 if is_double else paddle.float32)
