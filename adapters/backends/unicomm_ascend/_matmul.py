"""The fused matmuls of torch_npu, and those of Paddle's NPU plugin."""

from __future__ import annotations

import importlib
import math
from collections.abc import Collection, Sequence
from typing import Any

from unicomm.plugin import MXFP8_BLOCK, Call, Spec, Tensor, reraise_interrupt

from . import _cann, _fused
from ._communicator import Communicator
from ._memory import tiled_format

_GATHER, _SCATTER = "all_gather_matmul", "matmul_reduce_scatter"
_HALVES = ("float16", "bfloat16")
_K = range(256, 65535)
_SIZES: dict[str, Collection[int]] = {
    "A2": (2, 4, 8),
    "A3": (2, 4, 8, 16),
    "950DT": (2, 4, 8, 16, 32, 64),
}
_MOST_RANKS_UNQUANTIZED = 32
_MOST_RANKS_IN_PADDLE = 8
_MOST_SCATTERED_BYTES_ON_950 = 4 << 30
#: The vendor's scales come in pairs.
_PAIR = 2 * MXFP8_BLOCK
_PADDLE_OPS = {_GATHER: "fused_allgather_mm", _SCATTER: "fused_mm_reduce_scatter"}


def _declines_shared(call: Call) -> str | None:
    """Ranks share a gather's `a` and a scatter's product."""
    if reason := _fused.declines_hardware(call, _SIZES):
        return reason
    if any(call.hosts):
        return "the ranks are on several hosts"
    on_950 = _cann.generation() == "950DT"
    moving: Spec = call.outputs[1] if call.op == _GATHER else call.params["partial"]
    if not moving.numel:
        return "the tensors are empty"
    if call.op == _GATHER and call.params["form"].quantized_a:
        return _declines_k(moving.shape[-1]) if on_950 else "MXFP8 needs a 950DT"
    if moving.dtype.name not in (*_HALVES, *["float32"] * (on_950 and call.op == _SCATTER)):
        return f"it does not move {moving.dtype}"
    if call.op == _GATHER:
        return _declines_k(moving.shape[-1])
    if call.deterministic:
        return "the group is deterministic, and CANN has its own order of summation"
    if on_950 and moving.nbytes > _MOST_SCATTERED_BYTES_ON_950:
        return "the product is above 4 GiB"
    return None


def _declines_own(call: Call) -> str | None:
    form, (_, k, n) = call.params["form"], _dimensions(call)
    a, result = call.inputs[0].dtype, call.outputs[0].dtype
    if not n:
        return "the tensors are empty"
    if form.quantized_a != form.quantized_b:
        return "only one operand is MXFP8"
    if form.quantized_a:
        if _cann.generation() != "950DT" or call.framework.name != "torch":
            return "MXFP8 needs a 950DT and torch_npu"
        if result.name == "float64":
            return "it does not give float64"
        return _declines_k(k) or (f"K={k} is no multiple of {_PAIR}" if k % _PAIR else None)
    if a.name not in _HALVES:
        return f"it takes float16 or bfloat16, not {a}"
    if result != a:  # the op would ignore its `output_dtype`
        return f"it gives only the operands' {a}, not {result}"
    most = _MOST_RANKS_UNQUANTIZED if call.framework.name == "torch" else _MOST_RANKS_IN_PADDLE
    if call.size > most:
        return f"it takes up to {most} ranks"
    if call.framework.name != "torch" and _paddle_op(call) is None:
        return f"{call.framework.name} has no {_PADDLE_OPS[call.op]}"
    return _declines_k(k)


def _declines_k(k: int) -> str | None:
    return None if k in _K else f"K={k} is outside {_K[0]} to {_K[-1]}"


def _dimensions(call: Call) -> tuple[int, int, int]:
    """This rank's product is `[M, K] @ [K, N]`."""
    shape = call.inputs[0].shape[:: -1 if call.params["form"].trans_a else 1]
    return math.prod(shape[:-1]), shape[-1], call.outputs[0].shape[-1]


class _Matmul:
    #: Given no outputs, it appends the vendor's results. That saves a copy of each.
    allocates_outputs = True

    def __init__(self, call: Call, communicator: Communicator) -> None:
        self._call, self._communicator, self._portable = call, communicator, call.portable()
        name, form, (_, k, n) = call.framework.name, call.params["form"], _dimensions(call)
        self._subject = f"{call.op} with " + (f"K={k}" if call.op == _GATHER else f"N={n}")
        self._ballot = None
        if not (_fused.declines_process() or _declines_own(call)):
            dtypes = f"{call.inputs[0].dtype} to {call.outputs[0].dtype}"
            self._ballot = f"fused in {name} for K={k}, N={n}, {dtypes}"
        self._is_exclusive = _cann.generation() == "A2"
        self._multiply = _in_paddle if name != "torch" else _mxfp8 if form.quantized_a else _base
        self._gather_scales = None
        if len(call.outputs) == 3:  # the op returns the gathered bytes without their scales
            sizes = call.inputs[1].shape[:1] * call.size
            self._gather_scales = call.step(
                "all_gather", call.inputs[1:2], call.outputs[2:], dim=0, sizes=sizes
            )

    def __call__(self, inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
        call, communicator, framework = self._call, self._communicator, self._call.framework
        if not self._is_agreed(inputs):
            outputs += map(framework.empty, call.outputs[len(outputs) :])
            return self._portable(inputs, outputs)
        _fused.claim("matmul", communicator)
        form = call.params["form"]
        a, b, bias = form.split(inputs)
        # CANN takes `a` only as a contiguous matrix.
        left = framework.dense(framework.transpose(a[0]) if form.trans_a else a[0])
        a = [framework.reshape(left, _dimensions(call)[:2]), *map(framework.dense, a[1:])]
        results: list[Tensor] = []
        with communicator.queueing(call, results):
            results += self._multiply(call, a, b, communicator.name())
        for index, (result, spec) in enumerate(zip(results, call.outputs, strict=False)):
            shaped = framework.reshape(result, spec.shape)
            if index < len(outputs):
                framework.copy(outputs[index], shaped)
            else:  # autograd would refuse to let a view be changed in place
                outputs.append(shaped.detach())
        if self._gather_scales:
            outputs += map(framework.empty, call.outputs[len(outputs) :])
            self._gather_scales(a[1:], outputs[2:])
        if bias is not None:  # the ops ignore a bias, or add it once for each rank
            framework.add_to(outputs[0], bias)

    def _is_agreed(self, inputs: Sequence[Tensor]) -> bool:
        call, communicator, ballot = self._call, self._communicator, self._ballot
        if gap := communicator.gap_in_mesh:  # all ranks know of it
            _fused.note_fallback(call.op, gap)
            return False
        if ballot and any(tiled_format(call, tensor) for tensor in inputs):
            _fused.note_fallback(call.op, "an operand has a tiled format, such as FRACTAL_NZ")
            ballot = None
        is_free = not self._is_exclusive or _fused.is_free("matmul", communicator)
        return communicator.agreements.is_fused(self._subject, ballot, is_free)


def _weight(call: Call, b: Tensor) -> Tensor:
    """`[K, N]`: contiguous, or the transposed view of a contiguous matrix."""
    framework = call.framework
    if not framework.is_dense(framework.transpose(b)):
        b = framework.dense(b)
    return framework.transpose(b) if call.params["form"].trans_b else b


def _base(call: Call, a: Sequence[Tensor], b: Sequence[Tensor], name: str) -> Sequence[Tensor]:
    import torch_npu

    operands = a[0], _weight(call, b[0]), name, call.size
    if call.op == _GATHER:
        return tuple(torch_npu.npu_all_gather_base_mm(*operands, comm_mode="ai_cpu"))
    return [torch_npu.npu_mm_reduce_scatter_base(*operands, comm_mode="ai_cpu")]


def _mxfp8(call: Call, a: Sequence[Tensor], b: Sequence[Tensor], name: str) -> Sequence[Tensor]:
    import torch
    import torch_npu

    weight, scales = map(call.framework.dense, b)
    operands = a[0].view(torch.float8_e4m3fn), weight.view(torch.float8_e4m3fn).t(), name, call.size
    options = {
        "x1_scale": a[1].view(len(a[0]), -1, 2),
        "x2_scale": scales.view(len(weight), -1, 2).transpose(0, 1),
        "x1_scale_dtype": torch_npu.float8_e8m0fnu,
        "x2_scale_dtype": torch_npu.float8_e8m0fnu,
        "group_sizes": [1, 1, MXFP8_BLOCK],
        "y_dtype": getattr(torch, call.outputs[0].dtype.name),
        "comm_mode": "ai_cpu",
    }
    if call.op == _GATHER:
        product, gathered, _ = torch_npu.npu_all_gather_quant_mm(*operands, **options)
        return product, gathered.view(torch.uint8)
    return [torch_npu.npu_quant_mm_reduce_scatter(*operands, **options)[0]]


def _in_paddle(call: Call, a: Sequence[Tensor], b: Sequence[Tensor], name: str) -> Sequence[Tensor]:
    operands = a[0], call.framework.dense(_weight(call, b[0]))
    options = {"bias": None, "hcom": name, "world_size": call.size, "comm_turn": 0}
    if call.op == _GATHER:
        return tuple(_paddle_op(call)(*operands, gather_index=0, gather_output=True, **options))
    return [_paddle_op(call)(*operands, reduce_op="sum", **options)]


def _paddle_op(call: Call) -> Any:
    if call.framework.name != "paddle":
        return None
    try:
        return getattr(importlib.import_module("paddle_custom_device.npu"), _PADDLE_OPS[call.op])
    except (ImportError, AttributeError) as error:
        reraise_interrupt(error)
        return None


IMPLEMENTATIONS = (
    *_fused.offers(_GATHER, _Matmul, _declines_shared, _declines_own),
    *_fused.offers(_SCATTER, _Matmul, _declines_shared, _declines_own),
)
