"""Launches the kernels of a dispatch, for the steps that count, dispatch and spread rows."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

from unicomm.plugin import Call, DType, PointerRunner, Runner, Spec, Tensor

from . import _moe_layout
from ._arena import Arena
from ._kernels import BYTES, FORMATS
from ._launch import FittedLaunch
from ._layout import LINE_BYTES, VECTOR_BYTES, ceil_div, round_up
from ._moe_layout import MAX_PAYLOADS, WARP_BYTES, filled, for_any_rows, routing_words

#: In both formats, that many elements have whole vectors of scales.
_CUT_ELEMENTS = 512
#: At least the Tables of moe_dispatch.cu.
_TABLE_BYTES = 23 << 10
#: An inbox costs four passes over a row, and saves two trips. That pays up to so many bytes a rank.
DECODE_BYTES = 1 << 20
#: A step is no shorter, unless its row is. One that is copied on is no longer, to stay in L2.
LEAST_STEP_BYTES, FAN_OUT_STEP_BYTES, STEP_BYTES = 2048, 4096, 16384
#: How many bytes of tokens a GPU's ranks send ahead of the copies that follow.
LEAD_BYTES = 10 << 20
#: The warps that send, without and with quantising. The others copy what has arrived.
SENDERS = {"direct": (7, 11), "fanning out": (4, 7), "staging": (3, 6)}
_FORMS = {"dispatch_batches": {"BATCHED": "1"}, "spread_weighted_rows": {"WEIGHS": "1"}}
_ANY_TOKENS = 2**31 - 1

# The places in Args of moe_results.cuh.
_LENT_AT = 2 + 2 * MAX_PAYLOADS + 4
_WEIGHING_AT = _LENT_AT + 3 * MAX_PAYLOADS
_SIZES_AT = _WEIGHING_AT + 3
_TOKENS_AT, _ROWS_AT = _SIZES_AT + 2, _SIZES_AT + 4
_FLOW_WORDS, _CELLS_WORDS = 7 + 2 * MAX_PAYLOADS, 4 + MAX_PAYLOADS


def count_rows(call: Call, arena: Arena) -> Runner:
    (ids,), stream = call.inputs, arena.stream_getter(call)

    def build() -> tuple[FittedLaunch, Any]:
        shape = _shape(call, ids, [], [])
        function = _moe_layout.Kernel(arena, "moe_dispatch", BYTES, shape, []).at()
        return FittedLaunch(arena, 1, _words(call, _ANY_TOKENS, [], shape)), function

    launch, function = _moe_layout.kept(call, arena, ids.dtype, build)

    def run(tokens: int, rows: int, ids: int, sizes: int) -> None:
        launch.words[0], launch.words[_SIZES_AT], launch.words[_TOKENS_AT] = ids, sizes, tokens
        launch(function, stream())

    return for_any_rows(call, run, ids.shape[0], 0)


def dispatch_rows(call: Call, arena: Arena) -> Runner:
    (ids, _, *payloads), (*rows, out_ids, _, _, _) = call.inputs, call.outputs
    count = out_ids.shape[0] if call.params["layout"] == "rank" else out_ids.numel
    runner = for_any_rows(call, _mover(call, arena, ids, payloads), ids.shape[0], count)
    return _pooled(call, arena, rows, runner)


dispatch_batches = dispatch_rows


def spread_rows(call: Call, arena: Arena) -> Runner:
    ids, ids_at, rows = _routed_again(call)
    move = _mover(call, arena, ids, call.inputs[1:])

    def run(tokens: int, rows: int, route: int, *tensors: int) -> None:
        move(tokens, rows, route + ids_at, 0, *tensors, 0, 0, 0, 0)

    return _pooled(call, arena, call.outputs, for_any_rows(call, run, ids.shape[0], rows))


def spread_weighted_rows(call: Call, arena: Arena) -> Runner:
    call = replace(call, params={**call.params, "zero_fill": True})
    ids, ids_at, rows = _routed_again(call)
    launcher = _launcher(call, arena, ids, call.inputs[1:2])

    def run(
        tokens: int,
        rows: int,
        route: int,
        grad: int,
        y: int,
        weights: int,
        out: int,
        of_weights: int = 0,
    ) -> None:
        launcher.launch.words[_WEIGHING_AT:_SIZES_AT] = y, weights, of_weights
        launcher(tokens, rows, route + ids_at, 0, grad, out, 0, 0, 0, 0, beside=y)

    return for_any_rows(call, run, ids.shape[0], rows)


def _routed_again(call: Call) -> tuple[Spec, int, int]:
    """The ids in a route, their offset there, and the rows. Routing costs less than the places."""
    (route, first, *_), params = call.inputs, call.params
    ids_at = call.size * params["room"] * params["top_k"] * route.dtype.itemsize
    rows = math.prod(call.outputs[0].shape[: 2 if params["layout"] == "padded" else 1])
    return route.like([first.shape[0], params["top_k"]]), ids_at, rows


def _pooled(call: Call, arena: Arena, rows: Sequence[Spec], runner: PointerRunner) -> Runner:
    """Has it allocate the rows, its first outputs, in the pool if they belong there."""
    pool, count = arena.pool, len(rows)
    each = sum(spec.resized(0, 1).nbytes for spec in rows)

    def allocate_outputs(allocators: Sequence[Any], lengths: Sequence[int]) -> list[Tensor]:
        def allocate(part: slice) -> list[Tensor]:
            return [make(n) for make, n in zip(allocators[part], lengths[part], strict=False)]

        if not pool.expect(call, nbytes := each * lengths[0]):
            return allocate(slice(None))
        return pool.allocate(partial(allocate, slice(count)), nbytes) + allocate(slice(count, None))

    if _moe_layout.may_use_pool(call):
        runner.allocate_outputs = allocate_outputs
    return runner


def _mover(call: Call, arena: Arena, ids: Spec, payloads: Sequence[Spec]) -> Callable[..., None]:
    """It takes the tokens, the rows, and the addresses of `dispatch_rows`' inputs and outputs."""
    sources, starts = len(payloads), range(0, len(payloads), MAX_PAYLOADS)
    moves = [_launcher(call, arena, ids, payloads[at : at + MAX_PAYLOADS]) for at in starts]
    if len(moves) == 1:
        return moves[0]

    def move_in_batches(tokens: int, rows: int, ids: int, weights: int, *addresses: int) -> None:
        inputs, outputs, results = addresses[:sources], addresses[sources:-4], addresses[-4:]
        for at, move in zip(starts, moves, strict=True):
            batch = slice(at, at + MAX_PAYLOADS)
            move(tokens, rows, ids, weights, *inputs[batch], *outputs[batch], *results)
            weights, results = 0, (0, 0, 0, 0)  # the first launch has written those

    return move_in_batches


def _launcher(call: Call, arena: Arena, ids: Spec, payloads: Sequence[Spec]) -> _Launcher:
    kinds = ids.dtype, *((spec.shape[1:], spec.dtype) for spec in payloads)
    return _moe_layout.kept(call, arena, kinds, lambda: _Launcher(call, arena, ids, payloads))


class _Launcher:
    """For as many payloads as a launch takes, and any number of tokens and rows."""

    def __init__(self, call: Call, arena: Arena, ids: Spec, payloads: Sequence[Spec]) -> None:
        row_bytes = [math.prod(spec.shape[1:]) * spec.dtype.itemsize for spec in payloads]
        dtype, sent_bytes, forms = BYTES, row_bytes, dict(_FORMS.get(call.op, {}))
        if quant := call.params.get("quant"):
            (x,), scales = payloads, call.outputs[1]
            blocks = scales.shape[1 if "BATCHED" in forms else -1]
            forms["FORMAT"] = FORMATS[quant][0]
            row_bytes = [x.shape[1], blocks * scales.dtype.itemsize]
            sent_bytes = [x.shape[1], blocks * VECTOR_BYTES]
        if quant or "WEIGHS" in forms:
            dtype = payloads[0].dtype
        if cells := _cells(call, arena, sum(row_bytes), sent_bytes):
            module, flow, shared_bytes = "moe_dispatch_decode", [0], 0
        else:
            module, (flow, shared_bytes) = "moe_dispatch", _flow(call, arena, row_bytes, dtype)
        shape = _shape(call, ids, row_bytes, cells)
        words = _words(call, call.params["room"], flow, shape)
        self.launch = _moe_layout.launch(arena, words, shared_bytes)
        self._kernel = _moe_layout.Kernel(arena, module, dtype, shape, row_bytes, **forms)
        self._stream, self._lent = arena.stream_getter(call), arena.lent
        sources, targets = len(payloads), len(row_bytes)
        gaps = [8 * (MAX_PAYLOADS - used) for used in (sources, targets)]
        self._write = struct.Struct(f"2Q {sources}Q {gaps[0]}x {targets}Q {gaps[1]}x 4Q").pack_into
        self._to_lend = () if cells or "WEIGHS" in forms else range(targets)
        self._targets_at = 2 + sources

    def __call__(self, tokens: int, rows: int, *addresses: int, beside: int = 0) -> None:
        """`beside` is the address of a further tensor that it reads."""
        words, stream = self.launch.words, self._stream()
        self._write(words, 0, *addresses)
        words[_TOKENS_AT], words[_ROWS_AT] = tokens, rows
        for target in self._to_lend:
            at = _LENT_AT + 3 * target
            words[at : at + 3] = self._lent(addresses[self._targets_at + target], stream)
        self.launch(self._kernel.at(beside, *addresses[2:-4]), stream)


def _cells(call: Call, arena: Arena, row_bytes: int, sent_bytes: list[int]) -> list[int]:
    """Cells in moe_results.cuh, or nothing if the decode kernel does not serve the call."""
    *offsets, token_bytes = _offsets(sent_bytes)
    if not (
        room := _moe_layout.decode_room(call, row_bytes, DECODE_BYTES, call.size * token_bytes)
    ):
        return []
    runs = ceil_div(max(sent_bytes), WARP_BYTES)
    sending = _moe_layout.task_vectors(arena, room, 2 * runs if call.params.get("quant") else runs)
    receiving = _moe_layout.task_vectors(arena, call.size * room, runs)
    return [_moe_layout.log2_up(room), sending, receiving, token_bytes, *offsets]


def _flow(call: Call, arena: Arena, row_bytes: list[int], dtype: DType) -> tuple[list[int], int]:
    """The words that cut rows into steps, and the shared memory that those need."""
    total, quantizes = sum(row_bytes), bool(call.params.get("quant"))
    fans_out = call.params["layout"] != "rank" and call.size > 1
    senders = [
        SENDERS[how][quantizes] for how in ("fanning out" if fans_out else "direct", "staging")
    ]
    room = (arena.block_bytes - _TABLE_BYTES) // (2 * max(senders))
    longest = min(room, FAN_OUT_STEP_BYTES if fans_out else STEP_BYTES)
    fewest = _moe_layout.parts_for(call, arena, senders[0], total, LEAST_STEP_BYTES)
    for parts in itertools.count(max(fewest, ceil_div(total, longest))):
        cuts = [round_up(ceil_div(nbytes, parts), LINE_BYTES) for nbytes in row_bytes]
        if quantizes:
            elements = round_up(cuts[0], _CUT_ELEMENTS)
            cuts = [elements, elements // 32]  # a byte for 32 elements, or four for 128
        *offsets, step_bytes = _offsets(cuts)
        step_bytes = max(step_bytes, LINE_BYTES)
        buffer_bytes = step_bytes + quantizes * cuts[0] * dtype.itemsize
        if buffer_bytes <= room:
            break
    parts = max(1, *map(ceil_div, row_bytes, [max(cut, 1) for cut in cuts]))
    lead = LEAD_BYTES // (arena.crowd * step_bytes)
    words = [parts, step_bytes, buffer_bytes, lead, _moe_layout.fits_cache(call, total), *senders]
    return [*words, *chain(*zip(cuts, offsets, strict=True))], 2 * max(senders) * buffer_bytes


def _offsets(lengths: Sequence[int]) -> list[int]:
    """Where each lies if they follow each other in whole lines, and then their end."""
    return [*accumulate((round_up(length, LINE_BYTES) for length in lengths), initial=0)]


def _words(call: Call, room: int, flow: list[int], shape: list[int]) -> list[int]:
    """Args in moe_results.cuh, with no tokens, rows or addresses yet but that of `stray`."""
    stray = call.params.get("stray")
    addresses = [*[0] * (_SIZES_AT + 1), stray.address if stray else 0]
    return [*addresses, 0, room, 0, *filled(flow, _FLOW_WORDS), *shape]


def _shape(call: Call, ids: Spec, row_bytes: list[int], cells: list[int]) -> list[int]:
    params, quant = call.params, call.params.get("quant")
    return [
        *routing_words(call),
        params["align"],
        ids.dtype.itemsize == 8,
        params.get("zero_fill", False),
        bool(quant and FORMATS[quant][1]),
        len(row_bytes),
        *filled(row_bytes, MAX_PAYLOADS),
        *filled(cells, _CELLS_WORDS),
    ]
