"""Launches the kernels of a combine, for the steps collect_rows and collect_slots."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import replace

from unicomm.plugin import Call, Runner

from . import _moe_layout
from ._arena import Arena
from ._layout import LINE_BYTES, ceil_div, round_up
from ._lending import NOT_LENT
from ._moe_layout import WARP_BYTES, WORKERS, filled, for_any_rows, routing_words

#: At least the Tables of moe_combine.cu.
_TABLE_BYTES = 3 << 10
#: An inbox costs four passes over a row, and saves two trips. That pays up to so many bytes a rank.
DECODE_BYTES = 512 << 10
#: The same where the experts' rank hands over weights or sums, which costs a flow a third trip.
HANDED_OVER_DECODE_BYTES = 1 << 20
#: The longest steps through the ring: those that are copied there, and those that are added first.
COPIED_STEP_BYTES, PRESUMMED_STEP_BYTES = 2048, 4096
#: How many bytes the ranks of a GPU put in the rings ahead of their readers.
LEAD_BYTES = 36 << 20
#: With so many steps for each warp, none idles for long at the end.
_EVEN_STEPS = 8 * WORKERS

_FLOW_WORDS = 7
#: The start of Args in moe_terms.cuh: y, the route, weights, bias, keys, out, its loan and tokens.
_write_addresses = struct.Struct("10Q").pack_into


def collect_rows(call: Call, arena: Arena) -> Runner:
    collect, params = _collector(call, arena), call.params
    is_weighted, is_biased, is_keyed = params["weighted"], params["biased"], params["keyed"]

    def run(tokens: int, rows: int, y: int, route: int, *others: int) -> None:
        weights, bias = others[0] * is_weighted, others[is_weighted] * is_biased
        collect(tokens, rows, y, route, weights, bias, others[-2] if is_keyed else 0, others[-1])

    return _runner(call, run)


def collect_slots(call: Call, arena: Arena) -> Runner:
    options = dict.fromkeys(["weighted", "biased", "presum", "keyed"], False)
    slot_id = "i64" if call.inputs[2].dtype.itemsize == 8 else "int"
    collect = _collector(replace(call, params={**call.params, **options}), arena, SLOT_ID=slot_id)

    def run(tokens: int, rows: int, y: int, route: int, ids: int, weights: int, out: int) -> None:
        collect(tokens, rows, y, route, weights, 0, ids, out)

    return _runner(call, run)


def _runner(call: Call, run: Callable[..., None]) -> Runner:
    return for_any_rows(call, run, call.outputs[0].shape[0], call.inputs[0].matrix[0])


def _collector(call: Call, arena: Arena, **by_slot: str) -> Callable[..., None]:
    """It takes the tokens, the rows, and the addresses that lead the kernels' arguments."""
    kinds = call.outputs[0].shape[1], *(spec.dtype for spec in call.inputs)
    return _moe_layout.kept(call, arena, kinds, lambda: _launcher(call, arena, **by_slot))


def _launcher(call: Call, arena: Arena, **by_slot: str) -> Callable[..., None]:
    y, width, params = call.inputs[0], call.outputs[0].shape[1], call.params
    stream, room, row_bytes = arena.stream_getter(call), params["room"], width * y.dtype.itemsize
    token_bytes = params["top_k"] * round_up(row_bytes, LINE_BYTES)
    most = HANDED_OVER_DECODE_BYTES if params["weighted"] or params["presum"] else DECODE_BYTES
    if decoded := _moe_layout.decode_room(call, row_bytes, most, token_bytes):
        runs = ceil_div(row_bytes, WARP_BYTES)
        cells = (
            _moe_layout.log2_up(decoded),
            _moe_layout.task_vectors(arena, call.size * decoded, runs),
        )
        module, flow, shared_bytes = "moe_combine_decode", [0], 0
    else:
        module, cells = "moe_combine", (0, 0)
        flow, shared_bytes = _flow(call, arena, row_bytes)
    is_bias_wide = params["biased"] and call.inputs[2 + params["weighted"]].dtype != y.dtype
    options = params["weighted"], params["biased"], is_bias_wide, params["presum"], params["keyed"]
    shape = [*routing_words(call), width, *options, *cells]
    kernel = _moe_layout.Kernel(arena, module, y.dtype, shape, [row_bytes], **by_slot)
    words = [*[0] * 10, room, *filled(flow, _FLOW_WORDS), *shape]
    launch = _moe_layout.launch(arena, words, shared_bytes)
    may_use_pool = _moe_layout.may_use_pool(call)

    def collect(tokens: int, rows: int, *addresses: int) -> None:
        if may_use_pool:
            arena.pool.expect(call, rows * row_bytes)  # so that the next y fits
        now = stream()
        lent = NOT_LENT if decoded else arena.lent(addresses[0], now)
        _write_addresses(launch.words, 0, *addresses, *lent, tokens)
        launch(kernel.at(addresses[0], addresses[-1]), now)

    return collect


def _flow(call: Call, arena: Arena, row_bytes: int) -> tuple[list[int], int]:
    """The words that cut rows into steps, and the shared memory that those need."""

    def cut(parts: int) -> list[int]:
        step_bytes = round_up(max(ceil_div(row_bytes, parts), 1), WARP_BYTES)
        return [max(ceil_div(row_bytes, step_bytes), 1), step_bytes]

    parts = max(
        _moe_layout.parts_for(call, arena, WORKERS, row_bytes, 2 * WARP_BYTES),
        _moe_layout.parts_for(call, arena, _EVEN_STEPS, row_bytes, 8 * WARP_BYTES),
    )
    longest = PRESUMMED_STEP_BYTES if call.params["presum"] else COPIED_STEP_BYTES
    in_place, staged = cut(parts), cut(max(parts, ceil_div(row_bytes, longest)))
    buffer_bytes = (arena.block_bytes - _TABLE_BYTES) // WORKERS // WARP_BYTES * WARP_BYTES
    buffer_bytes = min(buffer_bytes, max(call.params["top_k"], 1) * in_place[1])
    terms = call.params["top_k"]
    if call.params["presum"] or call.params["layout"] == "rank":
        terms = min(terms, call.size) * (2 - call.params["presum"]) // 3
    lead = LEAD_BYTES // (arena.crowd * max(terms, 1) * staged[1])
    words = [*in_place, *staged, buffer_bytes, lead, _moe_layout.fits_cache(call, row_bytes)]
    return words, WORKERS * buffer_bytes
