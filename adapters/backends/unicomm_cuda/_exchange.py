"""Launches kernels/cuda/exchange.cu."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

from unicomm.plugin import Call, DType, PointerRunner, Region, Route, Runner, slices

from . import _layout
from ._arena import Arena
from ._kernels import BYTES, REDUCE_OPS
from ._launch import PeerLaunch

_MAX_ROUTES = 4


def exchange(call: Call, arena: Arena) -> Runner:
    routes = call.params["routes"]
    batches = [
        _launcher(call, arena, routes[first : first + _MAX_ROUTES], BYTES, None)
        for first in range(0, len(routes), _MAX_ROUTES)
    ]

    def run(*addresses: int) -> None:
        for batch in batches:
            batch(*addresses)

    return PointerRunner(call.framework, batches[0] if len(batches) == 1 else run)


def reduce_scatter(call: Call, arena: Arena) -> Runner:
    (x,), nbytes = call.inputs, call.outputs[0].nbytes
    sends = slices(x, call.params["dim"], call.params["sizes"])
    route = Route(0, 0, sends, (Region(0, 1, nbytes, nbytes),) * call.size)
    return PointerRunner(
        call.framework, _launcher(call, arena, [route], x.dtype, call.params["op"])
    )


def _launcher(
    call: Call, arena: Arena, routes: Sequence[Route], dtype: DType, op: str | None
) -> Callable[..., None]:
    function = arena.function("exchange", dtype, "exchange", REDUCES=int(op is not None))
    window = arena.round_bytes // arena.bulk_blocks // call.size // 512 * 512
    regions = [word for r in routes for region in (*r.send, *r.recv) for word in region]
    words = [0] * 3 * _MAX_ROUTES + [len(routes), window, REDUCE_OPS.index(op or "sum")]
    words += *regions, *[0] * 8 * call.size * (_MAX_ROUTES - len(routes))
    launch = PeerLaunch(arena, arena.bulk_blocks, _layout.THREADS, words)
    stream, live = arena.stream_getter(call), launch.words
    places = [(r.source, len(call.inputs) + r.target, r.picks) for r in routes]
    moves = [(word, at) for word, at in enumerate(chain(*places)) if at is not None]

    def run(*addresses: int) -> None:
        for word, at in moves:
            live[word] = addresses[at]
        launch(function, stream())

    return run
