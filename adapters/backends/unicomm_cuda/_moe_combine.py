"""Launches kernels/cuda/moe_combine.cu, for the steps collect_rows and collect_slots."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import replace

from unicomm.plugin import Call, PointerRunner, Runner

from . import _moe_layout
from ._arena import Arena, padded
from ._layout import LINE_BYTES, MAX_RANKS, ROUND_SLOTS, VECTOR_BYTES, round_up, stage_bytes
from ._moe_layout import longest_window, routing_words

_NOTE_BYTES = ROUND_SLOTS * VECTOR_BYTES
#: What a block stages in a round, or twice that where the other rows leave room in L2.
_ROUND_BYTES = 256 << 10
#: y, the route, weights, bias or ids, out; then where each rank can read y, and whether all can.
_ADDRESSES = 5 + MAX_RANKS + 1
_write_addresses = struct.Struct(f"{_ADDRESSES}Q").pack_into


def collect_rows(call: Call, arena: Arena) -> Runner:
    return PointerRunner(call.framework, _collector(call, arena))


def collect_slots(call: Call, arena: Arena) -> Runner:
    plain = replace(call, params={**call.params, "weighted": False, "biased": False})
    slot_id = "i64" if call.inputs[2].dtype.itemsize == 8 else "int"
    return PointerRunner(call.framework, _collector(plain, arena, SLOT_ID=slot_id))


def _collector(call: Call, arena: Arena, **by_slot: str) -> Callable[..., None]:
    """It takes the addresses of the step's inputs and output."""
    y, width, params = call.inputs[0], call.outputs[0].shape[1], call.params
    stream = arena.stream_getter(call)
    itemsize, y_bytes, rank = y.dtype.itemsize, y.nbytes, call.rank
    is_weighted, is_biased = params["weighted"], params["biased"]
    bias_itemsize = call.inputs[-1].dtype.itemsize
    is_ragged = width * itemsize % VECTOR_BYTES
    # One launch, unless a token's rows would overflow the stage.
    room = (stage_bytes(arena.blocks) - _NOTE_BYTES) // max(params["top_k"], 1)
    widest = room // LINE_BYTES * LINE_BYTES // itemsize
    shapes = {
        first: _shape(call, arena, min(widest, width - first)) for first in range(0, width, widest)
    }
    macros = _moe_layout.macros_for(call, arena, [*shapes.values()], width * itemsize)
    function = arena.function("moe_combine", y.dtype, "combine", **macros, **by_slot)
    words = [*[0] * _ADDRESSES, call.outputs[0].shape[0], params["room"]]
    launches = [
        (first, _moe_layout.launch(arena, words + shape)) for first, shape in shapes.items()
    ]
    unshared = padded([])

    def run(rows: int, route: int, *others: int) -> None:
        ids, weights = others[:2] if by_slot else (0, others[0] if is_weighted else 0)
        for first, launch in launches:
            source, out = rows + first * itemsize, others[-1] + first * itemsize
            extra = others[-2] + first * bias_itemsize if is_biased else ids
            y_at, is_shared = unshared.copy(), False
            if not (is_ragged or source % VECTOR_BYTES):
                if arena.segments:
                    y_at = arena.seen_at(source, y_bytes - first * itemsize)
                is_shared, y_at[rank] = y_at[rank] != 0, source
            _write_addresses(launch.words, 0, source, route, weights, extra, out, *y_at, is_shared)
            launch(function, stream())

    return run


def _shape(call: Call, arena: Arena, columns: int) -> list[int]:
    y, width, top_k = call.inputs[0], call.outputs[0].shape[1], call.params["top_k"]
    staged_bytes = round_up(columns * y.dtype.itemsize, LINE_BYTES)
    token_bytes = max(top_k, 1) * staged_bytes
    round_bytes = _ROUND_BYTES * (2 if call.params["room"] <= _moe_layout.CACHED_TOKENS else 1)
    round_bytes = min(round_bytes, stage_bytes(arena.blocks) - _NOTE_BYTES)
    window = min(longest_window(top_k), max(round_bytes // token_bytes, 1))
    return [
        *routing_words(call),
        columns,
        width,
        call.params["weighted"],
        call.params["biased"],
        call.params["biased"] and call.inputs[-1].dtype != y.dtype,
        window,
        longest_window(top_k),
        staged_bytes,
    ]
