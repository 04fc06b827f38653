"""Launches kernels/cuda/exchange.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unicomm.plugin import Call, DType, Region, Route, Runner, slices

from . import _layout
from ._arena import Arena
from ._driver import Launch
from ._kernels import BYTES, REDUCE_OPS

_MAX_ROUTES = 4


def exchange(call: Call, arena: Arena) -> Runner:
    routes = call.params["routes"]
    batches = [
        _runner(call, arena, routes[first : first + _MAX_ROUTES], BYTES, None)
        for first in range(0, len(routes), _MAX_ROUTES)
    ]

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        for batch in batches:
            batch(inputs, outputs)

    return batches[0] if len(batches) == 1 else run


def reduce_scatter(call: Call, arena: Arena) -> Runner:
    (x,), nbytes = call.inputs, call.outputs[0].nbytes
    sends = slices(x, call.params["dim"], call.params["sizes"])
    route = Route(0, 0, sends, (Region(0, 1, nbytes, nbytes),) * call.size)
    return _runner(call, arena, [route], x.dtype, call.params["op"])


def _runner(
    call: Call, arena: Arena, routes: Sequence[Route], dtype: DType, op: str | None
) -> Runner:
    function = arena.function("exchange", dtype, "exchange", REDUCES=int(op is not None))
    window = arena.round_bytes // call.size // 512 * 512
    regions = [word for r in routes for region in (*r.send, *r.recv) for word in region]
    words = [0] * 3 * _MAX_ROUTES + [len(routes), window, REDUCE_OPS.index(op or "sum")]
    words += *arena.peer_words, *regions, *[0] * 8 * call.size * (_MAX_ROUTES - len(routes))
    launch = Launch(arena.gpu, arena.blocks, _layout.THREADS, words, overlap=True)
    pointer, stream, live = call.framework.pointer, arena.stream_getter(call), launch.words

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        for index, (source, target, _, _, picks) in enumerate(routes):
            live[3 * index], live[3 * index + 1] = pointer(inputs[source]), pointer(outputs[target])
            if picks is not None:
                live[3 * index + 2] = pointer(inputs[picks])
        launch(function, stream())

    return run
