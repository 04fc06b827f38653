"""Transfers that hide behind a GEMM. Copy engines move the data, as a GEMM occupies every SM.

For the same reason, barriers stand between the GEMMs and not beside them. Each rank has an area
that its peers map. A round ends with a barrier, after which nobody uses the areas.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from _unicomm_shared.gpu.cuts import Transfer, cut
from _unicomm_shared.gpu.driver import Allocation, checked, copy
from _unicomm_shared.gpu.overlap import TILE_ROWS, share_of
from unicomm.plugin import Call, Runner

from ._arena import Arena, padded
from ._launch import Launch, PeerLaunch
from ._layout import LINE_BYTES, MAX_RANKS, OVERLAP_BYTES, THREADS, VECTOR_BYTES, ceil_div


class _Copy(NamedTuple):
    """Between a peer's area and the tensor of all ranks' rows."""

    address: int
    offset: int
    nbytes: int


def gather_ahead(call: Call, arena: Arena) -> Runner:
    """Each rank stages its shard, and pulls the others' while it multiplies what it has."""
    if not (areas := _areas(call, arena)):
        return _gather_then_multiply(call)
    (share,), pointer, rounds = call.inputs, call.framework.pointer, []
    row_bytes, own_area = share.nbytes // share.shape[0], areas[call.rank]
    stream, side, join = arena.stream_getter(call), arena.side_stream, _joiner(arena)
    barrier = _barrier(call, arena, areas, min(share.nbytes, OVERLAP_BYTES))
    for own in _rounds(share.shape[0], OVERLAP_BYTES // row_bytes):
        pieces = cut(call, own, arena.topology.bytes_per_second)
        pulls = [_copies(call, own, piece.transfers, areas) for piece in pieces]
        rounds.append((own.start * row_bytes, len(own) * row_bytes, pieces, pulls))
    own_offset = call.rank * share.nbytes

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        shard, gathered = pointer(inputs[0]), pointer(outputs[0])
        multiply, main = inputs[1], stream()

        def pull(copies: list[_Copy]) -> None:
            for address, offset, nbytes in copies:
                copy(gathered + offset, address, nbytes, side)

        with arena.gpu:
            for first, nbytes, pieces, pulls in rounds:
                copy(own_area, shard + first, nbytes, main)
                barrier(main)
                join(side, main)
                pull(pulls[0])
                copy(gathered + own_offset + first, shard + first, nbytes, main)
                for following, piece in enumerate(pieces, 1):
                    if piece.transfers:
                        join(main, side)
                    if following < len(pieces):
                        pull(pulls[following])
                    else:
                        barrier(main)
                    for rows in piece.gemms:
                        multiply(rows)

    return run


def scatter_behind(call: Call, arena: Arena) -> Runner:
    """Each finished piece is pushed to the ranks that sum it, while the next is multiplied."""
    if not (areas := _areas(call, arena)):
        return _multiply_then_scatter(call)
    (share,), rank, pointer, rounds = call.outputs, call.rank, call.framework.pointer, []
    row_bytes = share.nbytes // share.shape[0]
    stream, side, join = arena.stream_getter(call), arena.side_stream, _joiner(arena)
    room = OVERLAP_BYTES // (call.size - 1) // LINE_BYTES * LINE_BYTES
    barrier, add = _barrier(call, arena, areas, OVERLAP_BYTES), _kernel(call, arena, "add_terms")

    def slot(owner: int, sender: int) -> int:
        return areas[owner] + (sender - (sender > owner)) * room

    targets = [slot(peer, rank) for peer in range(call.size)]
    terms = padded([slot(rank, peer) for peer in range(call.size)])
    for own in _rounds(share.shape[0], room // row_bytes):
        pieces = cut(call, own, arena.topology.bytes_per_second)[::-1]
        pushes = [_copies(call, own, piece.transfers[::-1], targets) for piece in pieces]
        blocks = ceil_div(len(own) * row_bytes, THREADS * VECTOR_BYTES)
        launch = Launch(arena.gpu, blocks, THREADS, [*terms, 0, len(own) * share.shape[1]])
        rounds.append((own.start * row_bytes, [*zip(pieces, pushes, strict=True)], launch))
    own_offset = rank * share.nbytes

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        product, out, multiply, main = pointer(inputs[0]), pointer(outputs[0]), inputs[1], stream()
        with arena.gpu:
            for first, pieces, launch in rounds:
                for piece, pushes in pieces:
                    for rows in piece.gemms:
                        multiply(rows)
                    if pushes:
                        join(side, main)
                    for address, offset, nbytes in pushes:
                        copy(address, product + offset, nbytes, side)
                join(main, side)
                barrier(main)
                launch.words[rank] = product + own_offset + first
                launch.words[MAX_RANKS] = out + first
                launch(add, main)
                barrier(main)

    return run


def _areas(call: Call, arena: Arena) -> list[int]:
    """Empty, on all ranks, if the collective and the GEMM are to run one after the other."""
    hides = arena.topology.is_worth_hiding(call.size - 1, share_of(call).nbytes)
    return arena.overlap_areas() if hides else []


def _gather_then_multiply(call: Call) -> Runner:
    gather = call.step("all_gather", call.inputs, call.outputs)
    rows = slice(0, call.outputs[0].shape[0])

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        gather(inputs[:1], outputs)
        inputs[1](rows)

    return run


def _multiply_then_scatter(call: Call) -> Runner:
    scatter = call.step("reduce_scatter", call.inputs, call.outputs)
    rows = slice(0, call.inputs[0].shape[0])

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        inputs[1](rows)
        scatter(inputs[:1], outputs)

    return run


def _copies(call: Call, own: range, transfers: list[Transfer], areas: list[int]) -> list[_Copy]:
    """`areas` has, by peer, the address of the round's first row."""
    share = share_of(call)
    row_bytes = share.nbytes // share.shape[0]
    return [
        _Copy(
            areas[peer] + (first - own.start) * row_bytes,
            peer * share.nbytes + first * row_bytes,
            rows * row_bytes,
        )
        for peer, first, rows in transfers
    ]


def _kernel(call: Call, arena: Arena, name: str) -> Any:
    return arena.function("overlap", share_of(call).dtype, name, TERMS=call.size)


def _barrier(call: Call, arena: Arena, areas: list[int], used_bytes: int) -> Callable[[int], None]:
    function = _kernel(call, arena, "barrier")
    launch = PeerLaunch(arena, 1, 32, [*padded(areas), used_bytes], overlap=False)
    return lambda stream: launch(function, stream)


def _joiner(arena: Arena) -> Callable[[int, int], None]:
    """Makes a stream wait for the present end of another, for less than a new `Mark` costs."""
    with arena.gpu:
        handle = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    event = Allocation(arena.gpu, handle, cu.cuEventDestroy)

    def join(stream: int, other: int) -> None:
        checked(cu.cuEventRecord(event.address, other))
        checked(cu.cuStreamWaitEvent(stream, event.address, 0))

    return join


def _rounds(rows: int, most: int) -> list[range]:
    """Nearly equal runs of at most `most` rows, in whole GEMM tiles where there is room."""
    if rows <= most:
        return [range(rows)]
    tile = TILE_ROWS if most >= TILE_ROWS else 1
    tiles = ceil_div(rows, tile)
    length = ceil_div(tiles, ceil_div(tiles, most // tile)) * tile
    return [range(first, min(first + length, rows)) for first in range(0, rows, length)]
