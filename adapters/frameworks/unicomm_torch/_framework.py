from __future__ import annotations

import contextvars
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from unicomm.plugin import (
    Compiler,
    Device,
    DType,
    Framework,
    GradientNode,
    MemoryPool,
    Operators,
    Spec,
    Streams,
    Tensor,
    TensorOps,
    ThreadState,
)

from . import _fp8_gemm, _grouped_gemm, _modes, _split_gemm
from ._autograd import Bridge, apply_plainly
from ._memory_pool import TorchMemoryPool
from ._overlap import CudaStreams, TorchStreams, TorchThreadState
from ._tensor_ops import TorchOps

T = TypeVar("T")

#: torch_npu gives its own streams ids below this.
_EXTERNAL_NPU_STREAMS = 1 << 30
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
#: While a call is traced, the types that stand in for plain tensors.
STAND_INS: contextvars.ContextVar[tuple[type, ...]] = contextvars.ContextVar("types", default=())


@functools.cache
def _dtype(native: Any) -> DType:
    return DType(str(native).removeprefix("torch."), native.itemsize)


@functools.cache
def _device(native: Any) -> Device:
    return Device(native.type, native.index or 0)


@functools.cache
def _prototype(dtype: DType, device: Device) -> Tensor:
    """`new_empty` on this takes half as long as `torch.empty` with keywords."""
    empty = functools.partial(torch.empty, 0, dtype=getattr(torch, dtype.name), device=str(device))
    with torch.inference_mode(False):
        return _modes.unwatched(empty)


@functools.cache
def _cpu_has_gemm(dtype: Any) -> bool:
    """Without hardware support, a 16-bit GEMM is many times slower than a float32 one."""
    if dtype.itemsize > 2:
        return True
    check = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, check)())


def _has_data(tensor: Any) -> bool:
    """False once FSDP has freed the storage, and inside torch.func transforms such as vmap."""
    # Asking is better than catching data_ptr's RuntimeError, which could be a signal handler's.
    if not torch._C._has_storage(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize  # type: ignore[no-any-return]


def _cast(tensor: Any, dtype: Any) -> Any:
    if dtype == torch.float64 != tensor.dtype and tensor.device.type == "npu":
        return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)  # `to` would give float32
    return tensor.to(dtype)


def _autocast(operand: Any) -> Any:
    if torch.is_tensor(operand) and operand.is_floating_point() and operand.dtype != torch.float64:
        device = operand.device.type
        if torch.is_autocast_enabled(device):  # with a keyword, `to` tries fewer signatures
            return operand.to(dtype=torch.get_autocast_dtype(device))
    return operand


#: Before then, a tensor's class is not asked about the calls of a group that is written in Python.
_OLD_C10D = "" if torch.__version__ >= "2.14" else " (torch.distributed does so from torch 2.14 on)"


class Torch(Framework):
    name = "torch"
    tensor_type = torch.Tensor
    namespace = torch
    openmp_library = torch._C.__file__
    profiler_flag = vars(torch.autograd.profiler), "_is_profiler_enabled"
    idle_probes = _modes.IDLE_PROBES

    def spec(self, tensor: Tensor) -> Spec:
        stands_in = type(tensor) in STAND_INS.get()
        if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH and not stands_in:
            raise TypeError(f"is a {type(tensor).__name__}; pass its plain local tensor{_OLD_C10D}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError("is a sparse, nested or quantized tensor, not a plain one")
        if tensor.is_meta:
            raise TypeError("is a meta tensor, which has no data")
        if not stands_in and not _has_data(tensor) and tensor.numel():
            raise TypeError("has no data: its storage was freed, or torch.func has wrapped it")
        return Spec(tuple(tensor.shape), _dtype(tensor.dtype), _device(tensor.device))

    def key(self, tensor: Tensor) -> tuple[Any, ...]:
        plain = tensor.layout, _has_data(tensor)
        return type(tensor), tensor.shape, tensor.dtype, tensor.device, plain

    def _split_rows(self, tensor: Tensor, key: Any) -> tuple[tuple[int, ...], Hashable]:
        kind, shape, dtype, device, plain = key
        if not (plain[1] and shape):  # only `spec` tells an empty tensor from a freed one
            return super()._split_rows(tensor, key)
        rows, *others = shape
        return (rows,), (kind, dtype, device, plain, *others)

    def device(self, tensor: Tensor) -> Device:
        return _device(tensor.device)

    def dtype_name(self, dtype: object) -> str | None:
        return _dtype(dtype).name if isinstance(dtype, torch.dtype) else None

    pointer = staticmethod(torch.Tensor.data_ptr)

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return [stride * tensor.itemsize for stride in tensor.stride()]

    def is_dense(self, tensor: Tensor) -> bool:
        # A lazily conjugated or negated view has other values than its memory.
        return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())

    def alias(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in _modes.PLAIN_TYPES or tensor.layout != torch.strided:
            return tensor
        is_recorded = tensor.requires_grad and torch.is_grad_enabled()
        is_viewable = _has_data(tensor) or not tensor.numel()
        return tensor[...] if is_recorded and is_viewable else tensor.detach()

    def empty(self, spec: Spec) -> Tensor:
        return _prototype(spec.dtype, spec.device).new_empty(spec.shape)

    def allocator(self, spec: Spec) -> Callable[[], Tensor]:
        if spec.device.type == "cuda" and spec.shape:
            return functools.partial(self.allocator_of_rows(spec), spec.shape[0])
        return functools.partial(_prototype(spec.dtype, spec.device).new_empty, spec.shape)

    def allocator_of_rows(self, spec: Spec) -> Callable[[int], Tensor]:
        guarded, rest = _prototype(spec.dtype, spec.device).new_empty, spec.shape[1:]
        if spec.device.type != "cuda":
            return lambda rows: guarded((rows, *rest))
        # The allocation of torch's own compiled code. It skips the dispatcher, which takes as long
        # as a kernel launch, but it uses the current device.
        bare, current = torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getDevice
        ordinal, dtype = spec.device.ordinal, getattr(torch, spec.dtype.name)
        strides = tuple(max(1, math.prod(rest[dim:])) for dim in range(len(rest) + 1))

        def allocate(rows: int) -> Tensor:
            shape = rows, *rest
            return bare(shape, strides, dtype) if current() == ordinal else guarded(shape)

        return allocate

    def zeros(self, spec: Spec) -> Tensor:
        return self.empty(spec).zero_()

    def from_ints(self, values: Sequence[int], device: Device) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=str(device))

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.detach().copy_(source.detach())

    def _stack(self, tensors: Sequence[Tensor]) -> Tensor:
        with torch._C._DisableAutocast():  # which refuses the 16-bit type that is not its own
            return torch.stack([*tensors])

    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        native = getattr(torch, dtype.name)
        return tensor if tensor.dtype is native else _cast(tensor, native)

    def transpose(self, matrix: Tensor) -> Tensor:
        return matrix.t()

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        # Autocast leaves the out= forms alone.
        if a.dtype == out.dtype and (not a.is_cpu or _cpu_has_gemm(a.dtype)):
            if bias is not None and bias.dtype == out.dtype:
                torch.addmm(bias, a, b, out=out)
                return
            product = torch.mm(a, b, out=out)
        else:
            wide = torch.float64 if 8 in (a.itemsize, out.itemsize) else torch.float32
            product = out if out.dtype == wide else out.new_empty(out.shape, dtype=wide)
            if a.is_cuda and a.itemsize == 2 and wide == torch.float32 and a.numel() and b.numel():
                torch.mm(a, b, out_dtype=wide, out=product)
            else:
                torch.mm(_cast(a, wide), _cast(b, wide), out=product)
        if bias is not None:
            product.add_(bias)
        if product is not out:
            out.copy_(product)

    def add_product(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        if a.is_cuda:
            torch.addmm(out, a, b, out=out)
        else:
            super().add_product(a, b, out)

    def matmul_dequantized(
        self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None
    ) -> None:
        if not _split_gemm.takes(a, out):
            self.matmul(a, b, out, bias)
            return
        _split_gemm.multiply(a, b, out)
        if bias is not None:
            out.add_(bias)

    def fp8_gemm(self, b: Spec) -> Callable[..., None] | None:
        return _fp8_gemm.multiply if _fp8_gemm.takes(b) else None

    def grouped_gemm(self, b: Spec) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        return _grouped_gemm.multiply if _grouped_gemm.takes(b) else None

    def add_to(self, target: Tensor, addend: Tensor) -> None:
        target.add_(addend)

    def stream(self, device: Device) -> int:
        if device.type == "npu":  # this getter first launches the ops in torch_npu's task queue
            return int(torch.npu.current_stream(device.ordinal).npu_stream)
        return torch._C._cuda_getCurrentRawStream(device.ordinal)  # type: ignore[no-any-return]

    def stream_is_permanent(self, device: Device) -> bool:
        # torch destroys none of its own streams, and tells an ExternalStream only by its id.
        if device.type == "npu":
            return bool(torch.npu.current_stream(device.ordinal).stream_id < _EXTERNAL_NPU_STREAMS)
        if device.type != "cuda":
            return False
        identity = torch._C._cuda_getCurrentStream(device.ordinal)[0]
        return bool(identity == 0 or identity != self.stream(device))  # else it is the handle

    def streams(self, device: Device) -> Streams | None:
        if device.type == "cuda":
            return CudaStreams(device.ordinal, lambda: not self.stream_is_permanent(device))
        module = getattr(torch, device.type, None)
        return TorchStreams(module, device.ordinal) if hasattr(module, "set_stream") else None

    def thread_state(self, inputs: Sequence[Tensor]) -> ThreadState:
        return TorchThreadState(inputs, self.needs_grad(inputs))

    def memory_pool(self, device: Device) -> MemoryPool | None:
        has_pools = device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
        return TorchMemoryPool(device.ordinal) if has_pools else None

    def wrap(self, memory: Any, spec: Spec) -> Tensor:
        return torch.from_dlpack(memory).view(getattr(torch, spec.dtype.name)).view(spec.shape)

    def autocast(self, operands: Sequence[Any]) -> Sequence[Any]:
        if not torch._C._is_any_autocast_enabled():
            return operands
        cast = [*map(_autocast, operands)]
        return operands if all(map(operator.is_, cast, operands)) else cast

    def mark_written(self, tensor: Tensor) -> None:
        torch._C._increment_version((tensor,))

    def begin_span(self, name: str) -> Callable[[], object]:
        span = torch._C._profiler._RecordFunctionFast(name)
        span.__enter__()
        return lambda: span.__exit__(None, None, None)

    def needs_grad(self, tensors: Sequence[Tensor]) -> bool:
        return torch._C._any_requires_grad(*tensors) and torch.is_grad_enabled()  # type: ignore[no-any-return]

    def differentiate(self, node: GradientNode, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        apply = Bridge.apply if torch._C._are_functorch_transforms_active() else apply_plainly
        return apply(node, *inputs)  # type: ignore[no-any-return]

    def tensor_ops(self, device: Device) -> TensorOps:
        return TorchOps(device)

    def intercept(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Operators | None]:
        if _modes.is_plain_call(tensors):
            return tensors, None
        _modes.refuse_what_would_be_lost(tensors)
        tensors = [*map(_modes.awaited, tensors)]
        if not _modes.is_watched(tensors):
            return tensors, None
        from . import _operators

        return tensors, _operators

    def unwatched(self, call: Callable[[], T]) -> T:
        return _modes.unwatched(call)

    def compiler(self) -> Compiler:
        from . import _compile  # it imports dynamo, which takes seconds

        return _compile
