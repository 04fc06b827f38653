"""Launches kernels/cuda/quantized.cu."""

from __future__ import annotations

from unicomm.plugin import Call, Runner

from . import _layout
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
#: kCells of Pushed: the most tiles for a warp.
_PUSH_CELLS = 2
#: Pushing sends all of x to each peer. It pays up to so many elements, for up to 2, 4 and 8 ranks.
_PUSHED_ELEMENTS = 512 << 10, 128 << 10, 32 << 10


def all_reduce(call: Call, arena: Arena) -> Runner:
    slices, pitch = quantized_slices(call)
    if not (longest := max(each.padded for each in slices)):
        return lambda inputs, outputs: None
    size, tiles = call.size, ceil_div(longest, _PUSHED_TILE)
    pushes = longest * size <= _PUSHED_ELEMENTS[max(size - 1, 1).bit_length() - 1]
    if pushes and tiles * size <= _PUSH_CELLS * _WARPS * arena.blocks:
        kernel, block_tiles, round_tiles = "pushed", 0, 0
        blocks = min(arena.blocks, ceil_div(tiles * size, 4))
        warps = ceil_div(tiles * size, blocks)
    else:
        kernel, tiles = "staged", ceil_div(longest, _STAGED_TILE)
        block_tiles = ceil_div(tiles, arena.blocks)
        blocks, warps = ceil_div(tiles, block_tiles), block_tiles * size
        room = min(arena.round_bytes // arena.blocks, _layout.stage_bytes(arena.blocks))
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
