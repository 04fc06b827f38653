"""The portable forms of reductions that travel in a quantised format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from .._contracts.backend import Call, Runner
from .._contracts.spec import FLOAT32, Spec, Tensor
from .exchange import exchange, slices, spans, whole
from .formats import Quantization


def quantized_reduce_scatter(
    call: Call, way: Quantization, x: Spec, dim: int, sizes: Sequence[int]
) -> Runner:
    """Each slice is quantised along its last dimension, so no block spans two ranks."""
    framework, kernels, size, format = call.framework, call.kernels, call.size, way.format
    way = replace(way, is_summand=True)
    bounds = list(accumulate(sizes, initial=0))
    # Slices of the last dimension need quantising one by one only if they cut through a block.
    cuts_blocks = dim == len(x.shape) - 1 and any(
        bound % format.block and bound != bounds[-1] for bound in bounds
    )
    pieces = [format.specs(x.resized(dim, length)) for length in sizes]
    data_pieces, scale_pieces = zip(*pieces, strict=True)
    if cuts_blocks:
        data_starts, scale_starts = _starts(data_pieces), _starts(scale_pieces)
        sources = [data_pieces[0].like(data_starts[-1:]), scale_pieces[0].like(scale_starts[-1:])]
        sends = [spans(piece[i].nbytes for piece in pieces) for i in (0, 1)]
    else:
        sources = list(format.specs(x))
        sends = [slices(sources[i], dim, [p[i].shape[dim] for p in pieces]) for i in (0, 1)]
    mine = pieces[call.rank]
    # As matrices, since x may have all the dims that its framework allows.
    stacks = [spec.like((size, *spec.matrix)) for spec in mine]
    matrix = format.elements(mine[0]).matrix
    move = exchange(call, sources, stacks, sends, [spans([spec.nbytes] * size) for spec in mine])
    divisor = size if call.params["op"] == "avg" else 1

    def quantize_each_slice(tensor: Tensor, data: Tensor, scales: Tensor) -> None:
        rows = framework.reshape(tensor, x.matrix)  # Paddle slices up to 6 dims
        for rank in range(size):
            if data_pieces[rank].numel:
                way.quantize_into(
                    kernels,
                    framework.dense(rows[:, bounds[rank] : bounds[rank + 1]]),
                    data[data_starts[rank] : data_starts[rank + 1]],
                    scales[scale_starts[rank] : scale_starts[rank + 1]],
                )

    def run(inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
        wire = [*map(framework.empty, sources)]
        if cuts_blocks:
            quantize_each_slice(inputs[0], *wire)
        else:
            way.quantize_into(kernels, inputs[0], *wire)
        arrived = [*map(framework.empty, stacks)]
        move(wire, arrived)
        total = framework.reshape(outputs[0], matrix)
        format.dequantizer(kernels)(arrived[0], arrived[1], size, divisor, total)

    return run


def quantized_all_reduce(call: Call, way: Quantization) -> Runner:
    """Blocks are consecutive elements. The sum is quantised again, so all ranks get its bits."""
    framework, kernels, size, format = call.framework, call.kernels, call.size, way.format
    way = replace(way, is_summand=True)
    flat = call.inputs[0].like([call.inputs[0].numel])
    blocks_per_rank = (format.blocks(flat.numel) + size - 1) // size
    share = blocks_per_rank * format.block
    sizes = [min(share, max(0, flat.numel - rank * share)) for rank in range(size)]
    total = flat.like([sizes[call.rank]], FLOAT32)
    scatter = quantized_reduce_scatter(call, way, flat, 0, sizes)
    mine, everyone = format.specs(total), format.specs(flat)
    pieces = [format.specs(flat.like([length])) for length in sizes]
    recvs = [spans(piece[i].nbytes for piece in pieces) for i in (0, 1)]
    gather = exchange(call, mine, everyone, [whole(spec, size) for spec in mine], recvs)

    def run(inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
        summed, wire = [framework.empty(total)], [*map(framework.empty, everyone)]
        scatter([framework.reshape(inputs[0], flat.shape)], summed)
        gather(way.quantize(kernels, summed[0]), wire)
        result = framework.reshape(outputs[0], flat.shape)
        format.dequantizer(kernels)(wire[0], wire[1], 1, 1, result)

    return run


def _starts(pieces: Sequence[Spec]) -> list[int]:
    """The element at which each piece starts if they lie end to end, and then their total."""
    return list(accumulate((piece.numel for piece in pieces), initial=0))
