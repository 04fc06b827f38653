"""Transfers that hide behind a GEMM. Copy engines move the data, as a GEMM occupies every SM.

The staging area serves as one plain buffer here, between barriers that keep other kernels off it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver as cu

from unicomm.plugin import Call, Runner

from ._arena import Arena
from ._compile import element_macros
from ._driver import Launch, checked
from ._kernels import BYTES
from ._layout import STAGE_AT, STAGE_TOTAL
from ._streams import Mark

_TILE_ROWS = 256


def gather_ahead(call: Call, arena: Arena) -> Runner:
    """Each rank stages its shard, and pulls the others' while it multiplies what it has."""
    (rows, width), rank = call.inputs[0].shape, call.rank
    row_bytes = width * call.inputs[0].dtype.itemsize
    stream, side, barrier = arena.stream_getter(call), arena.side_stream, _barrier(arena)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        shard, gathered = map(call.framework.pointer, (inputs[0], outputs[0]))
        multiply, main = inputs[1], stream()
        with arena.gpu:
            for first, count in _chunks(rows, STAGE_TOTAL // row_bytes):
                nbytes, own = count * row_bytes, shard + first * row_bytes
                barrier(main)
                copy(arena.address + STAGE_AT, own, nbytes, main)
                barrier(main)
                Mark(main).hold(side)
                arrivals = []
                for peer in ring(call):
                    source = own if peer == rank else arena.arenas[peer] + STAGE_AT
                    start, carrier = peer * rows + first, main if peer == rank else side
                    copy(gathered + start * row_bytes, source, nbytes, carrier)
                    arrivals.append((Mark(carrier), slice(start, start + count)))
                for arrival, arrived in arrivals:
                    arrival.hold(main)
                    multiply(arrived)
            barrier(main)

    return run


def scatter_behind(call: Call, arena: Arena) -> Runner:
    """The GEMMs run ahead, and each finished piece is pushed to the rank that sums it."""
    (share,), rank, size = call.outputs, call.rank, call.size
    (rows, width), row_bytes = share.shape, share.shape[1] * share.dtype.itemsize
    stream, side, barrier = arena.stream_getter(call), arena.side_stream, _barrier(arena)
    reduce = arena.gpu.function("arithmetic", element_macros(share.dtype), "reduce")

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        product, out = map(call.framework.pointer, (inputs[0], outputs[0]))
        multiply, main = inputs[1], stream()
        with arena.gpu:
            barrier(main)
            for first, count in _chunks(rows, STAGE_TOTAL // size // row_bytes):
                nbytes = count * row_bytes
                for peer in reversed(ring(call)):
                    start = peer * rows + first
                    multiply(slice(start, start + count))
                    Mark(main).hold(side)
                    target = arena.arenas[peer] + STAGE_AT + rank * nbytes
                    copy(target, product + start * row_bytes, nbytes, side)
                barrier(side)
                words = [arena.address + STAGE_AT, out + first * row_bytes, size, count * width, 0]
                Launch(arena.gpu, 4 * arena.gpu.processors, 512, words)(reduce, side)
                barrier(side)
            Mark(side).hold(main)

    return run


def ring(call: Call) -> list[int]:
    """The ranks from this one onward, so that no two ranks ask the same peer at once."""
    return [(call.rank + step) % call.size for step in range(call.size)]


def copy(target: int, source: int, nbytes: int, stream: int) -> None:
    checked(cu.cuMemcpyAsync(target, source, nbytes, stream))


def _barrier(arena: Arena) -> Callable[[int], None]:
    function = arena.function("barrier", BYTES, "barrier")
    launch = Launch(arena.gpu, 1, 32, arena.peer_words)
    return lambda stream: launch(function, stream)


def _chunks(rows: int, most: int) -> Iterator[tuple[int, int]]:
    """Nearly equal runs of at most `most` rows, in whole GEMM tiles where there is room."""
    tile = _TILE_ROWS if most >= _TILE_ROWS else 1
    tiles = -(-rows // tile)
    step = -(-tiles // -(-tiles // (most // tile))) * tile
    return ((first, min(step, rows - first)) for first in range(0, rows, step))
