"""Transfers that hide behind a GEMM. Copy engines move the data, as a GEMM occupies every SM.

The staging area serves as one plain buffer here, between barriers that keep other kernels off it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from _unicomm_shared.gpu.driver import copy
from _unicomm_shared.gpu.overlap import in_pieces_if_it_pays, ring
from _unicomm_shared.gpu.streams import Mark
from unicomm.plugin import Call, Runner

from ._arena import Arena
from ._compile import element_macros
from ._kernels import BYTES
from ._launch import Launch, PeerLaunch
from ._layout import STAGE_AT, STAGE_TOTAL, ceil_div
from ._modules import kernel

_TILE_ROWS = 256
#: Fewer rows make a GEMM wait for its weights.
_PIECE_ROWS = 512


def gather_ahead(call: Call, arena: Arena) -> Runner:
    """Each rank stages its shard, and pulls the others' while it multiplies what it has."""
    (rows, width), rank = call.inputs[0].shape, call.rank
    row_bytes = width * call.inputs[0].dtype.itemsize
    stream, side, barrier = arena.stream_getter(call), arena.side_streams[0], _barrier(arena)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        shard, gathered = map(call.framework.pointer, (inputs[0], outputs[0]))
        multiply, main = inputs[1], stream()
        with arena.gpu:
            for first, count in _chunks(rows, STAGE_TOTAL // row_bytes):
                nbytes, own = count * row_bytes, shard + first * row_bytes
                barrier(main)
                copy(arena.address + STAGE_AT, own, nbytes, main)
                barrier(main)  # before the GEMM, which would keep it from running
                Mark(main).hold(side)
                copy(gathered + (rank * rows + first) * row_bytes, own, nbytes, main)
                arrivals = [(Mark(main), slice(rank * rows + first, rank * rows + first + count))]
                for peer in ring(call)[1:]:
                    # The last rows' GEMM cannot be hidden, so they arrive in small pieces.
                    piece = _PIECE_ROWS if peer == ring(call)[-1] else 2 * _PIECE_ROWS
                    for offset, length in _chunks(count, piece):
                        start = peer * rows + first + offset
                        source = arena.arenas[peer] + STAGE_AT + offset * row_bytes
                        copy(gathered + start * row_bytes, source, length * row_bytes, side)
                        arrivals.append((Mark(side), slice(start, start + length)))
                for arrival, arrived in arrivals:
                    arrival.hold(main)
                    multiply(arrived)
            barrier(main)

    return in_pieces_if_it_pays(call, run, arena.topology.bytes_per_second)


def scatter_behind(call: Call, arena: Arena) -> Runner:
    """The GEMMs run ahead, and each finished piece is pushed to the rank that sums it.

    Pieces fill the staging area's halves in turn, so that copies go on while one half is summed.
    """
    (share,), rank, size = call.outputs, call.rank, call.size
    (rows, width), row_bytes = share.shape, share.shape[1] * share.dtype.itemsize
    stream, (copies, sums), barrier = arena.stream_getter(call), arena.side_streams, _barrier(arena)
    reduce = kernel(arena.gpu, "arithmetic", element_macros(share.dtype), "reduce")
    half = STAGE_TOTAL // 2

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        product, out = map(call.framework.pointer, (inputs[0], outputs[0]))
        multiply, main, multiplied = inputs[1], stream(), 0
        with arena.gpu:
            barrier(main)
            emptied = [Mark(main)] * 2
            for turn, (first, count) in enumerate(_chunks(rows, half // size // row_bytes)):
                nbytes, at = count * row_bytes, STAGE_AT + turn % 2 * half
                missing = slice(multiplied, min(rows, first + max(count, _PIECE_ROWS)))
                emptied[turn % 2].hold(copies)
                for peer in reversed(ring(call)):
                    if multiplied < first + count:
                        multiply(slice(peer * rows + missing.start, peer * rows + missing.stop))
                        Mark(main).hold(copies)
                    piece = product + (peer * rows + first) * row_bytes
                    copy(arena.arenas[peer] + at + rank * nbytes, piece, nbytes, copies)
                multiplied = missing.stop if multiplied < first + count else multiplied
                Mark(copies).hold(sums)
                barrier(sums)
                words = [arena.address + at, out + first * row_bytes, size, count * width, 0]
                Launch(arena.gpu, 4 * arena.gpu.processors, 512, words)(reduce, sums)
                barrier(sums)
                emptied[turn % 2] = Mark(sums)
            Mark(sums).hold(main)

    return run


def _barrier(arena: Arena) -> Callable[[int], None]:
    function = arena.function("barrier", BYTES, "barrier")
    launch = PeerLaunch(arena, 1, 32, [], overlap=False)
    return lambda stream: launch(function, stream)


def _chunks(rows: int, most: int) -> Iterator[tuple[int, int]]:
    """Nearly equal runs of at most `most` rows, in whole GEMM tiles where there is room."""
    tile = _TILE_ROWS if most >= _TILE_ROWS else 1
    tiles, most_tiles = ceil_div(rows, tile), most // tile
    runs = ceil_div(tiles, most_tiles)
    run_rows = ceil_div(tiles, runs) * tile
    return ((first, min(run_rows, rows - first)) for first in range(0, rows, run_rows))
