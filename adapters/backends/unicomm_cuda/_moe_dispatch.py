"""Launches kernels/cuda/moe_dispatch.cu, for the steps that count, dispatch and spread rows."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from unicomm.plugin import Call, PointerRunner, Runner, Spec

from . import _moe_layout
from ._arena import Arena
from ._kernels import BYTES, FORMATS
from ._launch import PeerLaunch
from ._layout import LINE_BYTES, THREADS, round_up, stage_bytes
from ._moe_layout import MAX_PAYLOADS, longest_window, routing_words

#: As kCutBytes in moe.cuh. In both formats, that many elements have 16 bytes of scales.
_CUT_BYTES, _CUT_SCALE_BYTES = 512, 16
_ANY_TOKENS = 2**31 - 1
#: The addresses that lead the arguments: ids and weights, the payloads' sources and targets, and
#: the four other results.
_ADDRESSES = 2 + 2 * MAX_PAYLOADS + 4


class _Piece(NamedTuple):
    """Some columns of one payload."""

    payload: int
    offset: int
    nbytes: int
    from_pitch: int
    to_pitch: int
    cut: int = _CUT_BYTES


def count_rows(call: Call, arena: Arena) -> Runner:
    (ids,), stream = call.inputs, arena.stream_getter(call)
    shape, macros = _shape(call, arena, ids, []), _moe_layout.macros(arena.bulk_blocks)
    function = arena.function("moe_dispatch", BYTES, "dispatch", **macros)
    launch = PeerLaunch(arena, 1, THREADS, _words(call, ids, _ANY_TOKENS, 0, shape))

    def run(ids: int, sizes: int) -> None:
        launch.words[0], launch.words[_ADDRESSES] = ids, sizes
        launch(function, stream())

    return PointerRunner(call.framework, run)


def dispatch_rows(call: Call, arena: Arena) -> Runner:
    (ids, _, *payloads), (*rows, out_ids, _, _, _) = call.inputs, call.outputs
    is_by_rank = call.params["layout"] == "rank"
    count = out_ids.shape[0] if is_by_rank else out_ids.numel
    return PointerRunner(call.framework, _mover(call, arena, ids, payloads, len(rows), count))


dispatch_batches = dispatch_rows


def spread_rows(call: Call, arena: Arena) -> Runner:
    """The kernel routes again by the ids in `route`, which costs less than reading the places."""
    (route, *payloads), params = call.inputs, call.params
    ids = route.like([payloads[0].shape[0], params["top_k"]])
    ids_at = call.size * params["room"] * params["top_k"] * route.dtype.itemsize
    count = math.prod(call.outputs[0].shape[: 2 if params["layout"] == "padded" else 1])
    move = _mover(call, arena, ids, payloads, len(payloads), count)
    return PointerRunner(
        call.framework, lambda route, *tensors: move(route + ids_at, 0, *tensors, 0, 0, 0, 0)
    )


def _mover(
    call: Call, arena: Arena, ids: Spec, payloads: Sequence[Spec], targets: int, rows: int
) -> Callable[..., None]:
    """It takes the addresses of `dispatch_rows`' inputs and outputs."""
    stream, sources = arena.stream_getter(call), len(payloads)
    is_batched = call.op == "dispatch_batches"
    forms = {"BATCHED": "1"} if is_batched else {}
    if quant := call.params.get("quant"):
        dtype, forms["FORMAT"], scales = payloads[0].dtype, FORMATS[quant][0], call.outputs[1]
        scale_bytes = scales.shape[1 if is_batched else -1] * scales.dtype.itemsize
        batches = [_quantized_pieces(payloads[0], scale_bytes)]
    else:
        dtype = BYTES
        batches = [*_batches([_row_bytes(spec) for spec in payloads], stage_bytes(arena.blocks))]
    shapes = [_shape(call, arena, ids, pieces) for pieces in batches]
    macros = _moe_layout.macros_for(call, arena, shapes, _row_bytes(payloads[0]))
    function = arena.function("moe_dispatch", dtype, "dispatch", **macros, **forms)
    launches = [
        _moe_layout.launch(arena, _words(call, ids, call.params["room"], rows, shape))
        for shape in shapes
    ]

    if len(batches) == 1 and len(batches[0]) == targets:  # each piece is a whole payload
        gaps = [8 * (MAX_PAYLOADS - used) for used in (sources, targets)]
        write = struct.Struct(f"2Q {sources}Q {gaps[0]}x {targets}Q {gaps[1]}x 4Q").pack_into
        (launch,), words = launches, launches[0].words

        def move(*addresses: int) -> None:
            write(words, 0, *addresses)
            launch(function, stream())

        return move

    def move_in_batches(ids: int, weights: int, *addresses: int) -> None:
        routed = [weights, *addresses[-4:]]
        for pieces, launch in zip(batches, launches, strict=True):
            words = launch.words
            words[0], words[1], words[_ADDRESSES - 4 : _ADDRESSES] = ids, routed[0], routed[1:]
            for index, piece in enumerate(pieces):
                words[2 + index] = addresses[piece.payload] + piece.offset
                words[2 + MAX_PAYLOADS + index] = addresses[sources + piece.payload] + piece.offset
            launch(function, stream())
            routed = [0] * 5  # the first launch has written those

    return move_in_batches


def _row_bytes(spec: Spec) -> int:
    return math.prod(spec.shape[1:]) * spec.dtype.itemsize


def _quantized_pieces(x: Spec, scale_bytes: int) -> list[_Piece]:
    return [
        _Piece(0, 0, x.shape[1], _row_bytes(x), x.shape[1]),
        _Piece(1, 0, scale_bytes, 0, scale_bytes, _CUT_SCALE_BYTES),
    ]


def _batches(row_bytes: Sequence[int], room: int) -> Iterator[list[_Piece]]:
    """One, unless the payloads are more than a launch takes, or a token overflows the stage."""
    batch: list[_Piece] = []
    for payload, pitch in enumerate(row_bytes):
        for offset in range(0, max(pitch, 1), room):
            piece = _Piece(payload, offset, min(room, pitch - offset), pitch, pitch)
            if len(batch) == MAX_PAYLOADS or _staged_offsets([*batch, piece])[-1] > room:
                yield batch
                batch = []
            batch.append(piece)
    yield batch


def _staged_offsets(pieces: Sequence[_Piece]) -> list[int]:
    """Where each piece lies in a staged token, and then the token's length."""
    return [*accumulate((round_up(piece.nbytes, LINE_BYTES) for piece in pieces), initial=0)]


def _words(call: Call, ids: Spec, room: int, rows: int, shape: list[int]) -> list[int]:
    """Args in moe_dispatch.cu, with no addresses yet but that of `stray`."""
    stray = call.params.get("stray")
    addresses = [*[0] * (_ADDRESSES + 1), stray.address if stray else 0]
    return [*addresses, ids.shape[0], room, rows, *shape]


def _shape(call: Call, arena: Arena, ids: Spec, pieces: list[_Piece]) -> list[int]:
    params, (*offsets, staged_bytes) = call.params, _staged_offsets(pieces)
    quant = params.get("quant")
    window = min(
        longest_window(params["top_k"]),
        stage_bytes(arena.blocks) // max(staged_bytes, 1),
    )
    described = [
        [piece.nbytes, piece.from_pitch, piece.to_pitch, offset, piece.cut]
        for piece, offset in zip(pieces, offsets, strict=True)
    ]
    return [
        *routing_words(call),
        params["align"],
        ids.dtype.itemsize == 8,
        params.get("zero_fill", False),
        bool(quant and FORMATS[quant][1]),
        window,
        staged_bytes,
        len(pieces),
        *chain(*described),
        *[0] * 5 * (MAX_PAYLOADS - len(pieces)),
    ]
