"""Launches kernels/cuda/moe_spread.cu and moe_collect.cu."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from unicomm.plugin import Call, Runner

from . import _layout
from ._arena import Arena, padded
from ._kernels import BYTES
from ._launch import Launch
from ._layout import THREADS, VECTOR_BYTES, ceil_div

_NOTE_BYTES = 8


def spread_rows(call: Call, arena: Arena) -> Runner:
    x, (rows, width), quantizes = call.inputs[0], call.outputs[0].shape, len(call.outputs) == 2
    x_pitch, pitch = width * x.dtype.itemsize, width * call.outputs[0].dtype.itemsize
    function = arena.function(
        "moe_spread", x.dtype if quantizes else BYTES, "spread", QUANTIZES=int(quantizes)
    )
    stream, room = arena.stream_getter(call), _layout.stage_bytes(arena.blocks)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        source, places, order, out, *scales = map(call.framework.pointer, (*inputs, *outputs))
        for first in range(0, pitch, room):  # once, unless a row is wider than the staging area
            nbytes = min(room, pitch - first)
            stride = _aligned(nbytes) + quantizes * _aligned(ceil_div(nbytes, 32))
            # A third of the usual round, as the rows on their way out compete for L2.
            window = min(max(1, arena.round_bytes // 3 // stride), _tokens_per_block(call, arena))
            words = [source + first, out + first, sum(scales), order, rows, nbytes, x_pitch, pitch]
            words += window, *_tokens(call, places, x.shape[0]), *arena.peer_words
            Launch(arena.gpu, arena.blocks, THREADS, words, overlap=True)(function, stream())

    return run


def collect_rows(call: Call, arena: Arena) -> Runner:
    y, (tokens, width), params = call.inputs[0], call.outputs[0].shape, call.params
    function = arena.function("moe_collect", y.dtype, "collect")
    stream, itemsize = arena.stream_getter(call), y.dtype.itemsize
    by_expert = params["layout"] == "expert"
    terms = max(1, params["top_k"] if by_expert else call.size)
    room, most = _layout.stage_bytes(arena.blocks) - VECTOR_BYTES, _tokens_per_block(call, arena)
    widest = (room // terms - _NOTE_BYTES) // VECTOR_BYTES * VECTOR_BYTES // itemsize

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        rows, places, ids, *weights, out = map(call.framework.pointer, (*inputs, *outputs))
        for first in range(0, width, widest):  # once, unless a token's rows overflow the area
            columns, source = min(widest, width - first), rows + first * itemsize
            y_at = padded([])
            if (source | width * itemsize) % VECTOR_BYTES == 0:
                y_at = arena.seen_at(source, y.nbytes - first * itemsize)
                shared, y_at[call.rank] = any(y_at), source
            else:
                shared = False
            window = room // (terms * (_NOTE_BYTES + _aligned(columns * itemsize)))
            words = [source, out + first * itemsize, ids, sum(weights), *y_at, shared, columns]
            words += width, params["top_k"], params["experts_per_rank"], by_expert
            words += min(most, window), min(most, room // (terms * _NOTE_BYTES))
            words += *_tokens(call, places, tokens), *arena.peer_words
            Launch(arena.gpu, arena.blocks, THREADS, words, overlap=True)(function, stream())

    return run


def _tokens(call: Call, places: int, own: int) -> list[int]:
    """Tokens in moe.cuh."""
    sizes = list(call.params["sizes"])
    starts = list(accumulate(sizes[:-1], initial=0))
    return [places, *padded(sizes), *padded(starts), max(sizes), own, call.inputs[1].shape[1]]


def _tokens_per_block(call: Call, arena: Arena) -> int:
    return max(1, ceil_div(int(max(call.params["sizes"])), arena.blocks))


def _aligned(nbytes: int) -> int:
    return ceil_div(nbytes, VECTOR_BYTES) * VECTOR_BYTES
