"""Launches kernels/cuda/moe_combine.cu, for the step collect_rows."""

from __future__ import annotations

import struct

from unicomm.plugin import Call, PointerRunner, Runner

from . import _moe_layout
from ._arena import Arena, padded
from ._launch import PeerLaunch
from ._layout import (
    LINE_BYTES,
    MAX_RANKS,
    ROUND_SLOTS,
    THREADS,
    VECTOR_BYTES,
    round_up,
    stage_bytes,
)
from ._moe_layout import longest_window, routing_words

_NOTE_BYTES = ROUND_SLOTS * VECTOR_BYTES
#: y, the route, weights, bias and out; then where each rank can read y, and whether all can.
_write_addresses = struct.Struct(f"{5 + MAX_RANKS + 1}Q").pack_into


def collect_rows(call: Call, arena: Arena) -> Runner:
    y, width, params = call.inputs[0], call.outputs[0].shape[1], call.params
    function, stream = _moe_layout.kernel(arena, "combine", y.dtype), arena.stream_getter(call)
    itemsize, y_bytes, rank = y.dtype.itemsize, y.nbytes, call.rank
    is_weighted, is_biased = params["weighted"], params["biased"]
    bias_itemsize = call.inputs[-1].dtype.itemsize
    is_ragged = width * itemsize % VECTOR_BYTES
    # One launch, unless a token's rows would overflow the stage.
    room = (stage_bytes(arena.blocks) - _NOTE_BYTES) // max(params["top_k"], 1)
    widest = room // LINE_BYTES * LINE_BYTES // itemsize
    launches = [
        (first, _launch(call, arena, min(widest, width - first)))
        for first in range(0, width, widest)
    ]
    unshared = padded([])

    def run(rows: int, route: int, *others: int) -> None:
        weights = others[0] if is_weighted else 0
        for first, launch in launches:
            source, out = rows + first * itemsize, others[-1] + first * itemsize
            bias = others[-2] + first * bias_itemsize if is_biased else 0
            y_at, is_shared = unshared.copy(), False
            if not (is_ragged or source % VECTOR_BYTES):
                if arena.segments:
                    y_at = arena.seen_at(source, y_bytes - first * itemsize)
                is_shared, y_at[rank] = y_at[rank] != 0, source
            _write_addresses(launch.words, 0, source, route, weights, bias, out, *y_at, is_shared)
            launch(function, stream())

    return PointerRunner(call.framework, run)


def _launch(call: Call, arena: Arena, columns: int) -> PeerLaunch:
    y, (tokens, width), top_k = call.inputs[0], call.outputs[0].shape, call.params["top_k"]
    staged_bytes = round_up(columns * y.dtype.itemsize, LINE_BYTES)
    room = stage_bytes(arena.blocks) - _NOTE_BYTES
    window = min(
        _moe_layout.WINDOWS["combine"],
        longest_window(top_k),
        room // (max(top_k, 1) * staged_bytes),
    )
    words = [
        *[0] * (5 + MAX_RANKS + 1),
        *routing_words(call, tokens),
        columns,
        width,
        call.params["biased"] and call.inputs[-1].dtype != y.dtype,
        window,
        longest_window(top_k),
        staged_bytes,
    ]
    return PeerLaunch(arena, _moe_layout.blocks(arena), THREADS, words)
