"""The MXFP8 format, and reductions that travel in it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from .._contracts.arguments import named
from .._contracts.backend import Call, Runner
from .._contracts.kernels import MXFP8_BLOCK, Kernels
from .._contracts.spec import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8, DType, Spec, Tensor
from .._engine.checks import describe, float_dtype, require_choice, require_dtype, require_shape
from .._registry.frameworks import kernels_for
from .exchange import exchange, slices, spans, whole

QUANTIZABLE = (FLOAT16, BFLOAT16, FLOAT32)


class MXFP8(NamedTuple):
    """An OCP MX v1.0 tensor: each 32 elements of the last dimension share a power-of-two scale."""

    #: uint8 `[..., K]`, holding E4M3.
    data: Tensor
    #: uint8 `[..., ceil(K / 32)]`, holding E8M0.
    scales: Tensor


def mxfp8_quantize(x: Tensor, *, rounding: str = "floor") -> MXFP8:
    """Quantises along the last dimension. A block that holds a NaN or an infinity becomes all NaN.

    With "floor", OCP's rule for the scale, a block's largest values may clip. With "ceil",
    Transformer Engine's, none does.
    """
    try:
        framework, (spec,) = describe(["x"], [x])
        require_choice("rounding", rounding, ("floor", "ceil"))
        require_dtype("x", spec, QUANTIZABLE)
        require_shape("x", spec, len(spec.shape) > 0, "[..., K]")
    except (TypeError, ValueError) as error:
        raise named("mxfp8_quantize", error) from None
    return quantize(kernels_for(framework, spec.device), framework.dense(x), rounding == "ceil")


def mxfp8_dequantize(q: MXFP8, dtype: Any = "float32") -> Tensor:
    """The values of an MXFP8 tensor, rounded to `dtype`."""
    try:
        if not isinstance(q, MXFP8):
            raise TypeError(f"q must be an MXFP8, not {type(q).__name__}")
        framework, (data, scales) = describe(["q.data", "q.scales"], q)
        require_mxfp8("q", data, scales)
        result = float_dtype("dtype", dtype, framework)
    except (TypeError, ValueError) as error:
        raise named("mxfp8_dequantize", error) from None
    return dequantize(kernels_for(framework, data.device), q, result)


def operand_names(name: str, quantized: bool) -> list[str]:
    return [f"{name}.data", f"{name}.scales"] if quantized else [name]


def quantized_specs(spec: Spec) -> tuple[Spec, Spec]:
    return spec.like(dtype=UINT8), spec.like((*spec.shape[:-1], _blocks(spec.shape[-1])), UINT8)


def require_mxfp8(name: str, data: Spec, scales: Spec) -> None:
    require_dtype(f"{name}.data", data, [UINT8])
    require_dtype(f"{name}.scales", scales, [UINT8])
    require_shape(f"{name}.data", data, len(data.shape) > 0, "[..., K]")
    expected = quantized_specs(data)[1].shape
    require_shape(f"{name}.scales", scales, scales.shape == expected, str(list(expected)))


def quantize(kernels: Kernels, x: Tensor, round_up: bool = False) -> MXFP8:
    framework = kernels.framework
    q = MXFP8(*map(framework.empty, quantized_specs(framework.spec(x))))
    kernels.quantize(x, round_up, *q)
    return q


def dequantize(kernels: Kernels, q: Sequence[Tensor], dtype: DType) -> Tensor:
    framework = kernels.framework
    data, scales = map(framework.dense, q)
    out = framework.empty(framework.spec(data).like(dtype=FLOAT32 if dtype == FLOAT64 else dtype))
    kernels.dequantize(data, scales, 1, 1, out)
    return framework.cast(out, dtype)


def quantized_reduce_scatter(call: Call, x: Spec, dim: int, sizes: Sequence[int]) -> Runner:
    """Each slice is quantised along its last dimension, so no block spans two ranks."""
    framework, kernels, size = call.framework, call.kernels, call.size
    bounds = list(accumulate(sizes, initial=0))
    # Slices of the last dimension need quantising one by one only if they cut through a block.
    aligned = dim < len(x.shape) - 1 or all(b % MXFP8_BLOCK == 0 or b == bounds[-1] for b in bounds)
    pieces = [quantized_specs(x.resized(dim, length)) for length in sizes]
    if aligned:
        sources = list(quantized_specs(x))
        sends = [slices(sources[i], dim, [p[i].shape[dim] for p in pieces]) for i in (0, 1)]
    else:
        sends = [spans(piece[i].nbytes for piece in pieces) for i in (0, 1)]
        sources = [x.like([sum(r.nbytes for r in send)], UINT8) for send in sends]
    mine = pieces[call.rank]
    # As matrices, since x may have all the dims that its framework allows.
    stacks, matrix = [spec.like((size, *spec.matrix)) for spec in mine], mine[0].matrix
    move = exchange(call, sources, stacks, sends, [spans([spec.nbytes] * size) for spec in mine])
    divisor = size if call.params["op"] == "avg" else 1

    def run(inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
        wire = [*map(framework.empty, sources)]
        if aligned:
            kernels.quantize(inputs[0], False, *wire)
        else:
            rows = framework.reshape(inputs[0], x.matrix)  # Paddle slices up to 6 dims
            for rank in range(size):
                if pieces[rank][0].numel:
                    piece = framework.dense(rows[:, bounds[rank] : bounds[rank + 1]])
                    data, scales = (
                        flat[send[rank].offset : send[rank].offset + send[rank].nbytes]
                        for flat, send in zip(wire, sends, strict=True)
                    )
                    kernels.quantize(piece, False, data, scales)
        arrived = [*map(framework.empty, stacks)]
        move(wire, arrived)
        total = framework.reshape(outputs[0], matrix)
        kernels.dequantize(arrived[0], arrived[1], size, divisor, total)

    return run


def quantized_all_reduce(call: Call) -> Runner:
    """Blocks are 32 consecutive elements. The sum is quantised again, so all ranks get its bits."""
    framework, kernels, size = call.framework, call.kernels, call.size
    flat = call.inputs[0].like([call.inputs[0].numel])
    share = -(-_blocks(flat.numel) // size) * MXFP8_BLOCK
    sizes = [min(share, max(0, flat.numel - rank * share)) for rank in range(size)]
    total = flat.like([sizes[call.rank]], FLOAT32)
    scatter = quantized_reduce_scatter(call, flat, 0, sizes)
    mine, everyone = quantized_specs(total), quantized_specs(flat)
    recvs = [spans(sizes), spans(map(_blocks, sizes))]
    gather = exchange(call, mine, everyone, [whole(spec, size) for spec in mine], recvs)

    def run(inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
        summed, wire = [framework.empty(total)], [*map(framework.empty, everyone)]
        scatter([framework.reshape(inputs[0], flat.shape)], summed)
        gather(quantize(kernels, summed[0]), wire)
        kernels.dequantize(wire[0], wire[1], 1, 1, framework.reshape(outputs[0], flat.shape))

    return run


def _blocks(length: int) -> int:
    return -(-length // MXFP8_BLOCK)
