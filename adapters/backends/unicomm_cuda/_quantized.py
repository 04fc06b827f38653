"""Launches kernels/cuda/quantized.cu."""

from __future__ import annotations

from unicomm.plugin import Call, Runner

from ._arena import Arena
from ._fused import pointer_runner
from ._kernels import FORMATS
from ._launch import PeerLaunch
from ._layout import THREADS, VECTOR_BYTES, ceil_div
from ._slicing import quantized_slices

_WARPS = THREADS // 32
_RUN = 8
_PUSHED_TILE, _STAGED_TILE = 32 * _RUN, 32 * 2 * _RUN
_STAGED_TILE_BYTES = 33 * VECTOR_BYTES
#: By op, the most Ki elements for `to_all` and for `to_owners`, for up to 2, 4 and 8 ranks. Both
#: send 2 bytes for an element, and so are only for calls that latency bounds.
_PUSHED = {
    "all_reduce": [(256, 512), (64, 512), (48, 192)],
    "reduce_scatter": [(32, 512), (16, 512), (24, 384)],
}


def all_reduce(call: Call, arena: Arena) -> Runner:
    slices, pitch = quantized_slices(call)
    if not (longest := max(each.padded for each in slices)):
        return lambda inputs, outputs: None
    size, tiles = call.size, ceil_div(longest, _PUSHED_TILE)
    to_all, to_owners = _PUSHED[call.op][max(size - 1, 1).bit_length() - 1]
    block_tiles = round_tiles = 0
    is_tiny = longest * size <= to_all << 10
    warps = tiles * size if is_tiny else tiles
    if longest * size <= to_owners << 10 and warps <= _WARPS * arena.blocks:
        kernel, blocks = "to_all" if is_tiny else "to_owners", min(arena.blocks, warps)
        warps = ceil_div(warps, blocks)
    else:
        kernel, tiles = "staged", ceil_div(longest, _STAGED_TILE)
        block_tiles = ceil_div(tiles, arena.blocks)
        blocks, warps = ceil_div(tiles, block_tiles), block_tiles * size
        room = arena.round_bytes // 2 // arena.blocks  # two rounds are under way at a time
        rounds = ceil_div(block_tiles, room // ((size + 1) * _STAGED_TILE_BYTES))
        round_tiles = ceil_div(block_tiles, rounds)

    name, round_up = FORMATS[call.params["quant"]]
    words = [0, 0, *(word for each in slices for word in each[:4]), pitch]
    words += round_up, tiles, block_tiles, round_tiles
    macros = {
        "FORMAT": "fp8_summand" if name == "fp8" else name,
        "GATHERS": int(call.op == "all_reduce"),
        "DIVISOR": size if call.params["op"] == "avg" else 1,
    }
    general, plain = (
        arena.function("quantized", call.inputs[0].dtype, kernel + variant, **macros)
        for variant in ("", "_plain")
    )
    if any((each.first | each.width | pitch * (each.rows > 1)) % _RUN for each in slices):
        plain = general
    launch = PeerLaunch(arena, blocks, 32 * min(warps, _WARPS), words)
    return pointer_runner(call, arena, launch, general, plain)


reduce_scatter = all_reduce
