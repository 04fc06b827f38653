"""Launches kernels/cuda/exchange.cu."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from itertools import chain

from unicomm.plugin import Call, DType, PointerRunner, Region, Route, Runner, slices

from . import _layout
from ._arena import Arena
from ._kernels import BYTES, REDUCE_OPS
from ._launch import PeerLaunch

_MAX_ROUTES = 4
#: In Args, after the addresses and three more words.
_REGIONS_AT = 3 * _MAX_ROUTES + 3


def exchange(call: Call, arena: Arena) -> Runner:
    routes = call.params["routes"]
    batches = [
        _launcher(call, arena, routes[first : first + _MAX_ROUTES], BYTES, None)
        for first in range(0, len(routes), _MAX_ROUTES)
    ]

    def run(*addresses: int) -> None:
        for batch in batches:
            batch(*addresses)

    if len(batches) > 1:
        return PointerRunner(call.framework, run)
    runner = PointerRunner(call.framework, batches[0])
    runner.rerouted = _rerouting(call, arena)  # type: ignore[attr-defined]
    return runner


def _rerouting(call: Call, arena: Arena) -> Callable[[Sequence[Route]], Runner]:
    """Its runners share one more launch, to which each writes its own regions."""
    routes = call.params["routes"]
    regions = struct.Struct(f"{8 * call.size * len(routes)}Q")
    shared = functools.cache(lambda: _launcher(call, arena, routes, BYTES, None))

    def rerouted(routes: Sequence[Route]) -> Runner:
        launch, words = shared(), _regions(routes)

        def run(*addresses: int) -> None:
            regions.pack_into(launch.words, 8 * _REGIONS_AT, *words)  # type: ignore[attr-defined]
            launch(*addresses)

        return arena.releasing_stream(PointerRunner(call.framework, run))

    return rerouted


def _regions(routes: Sequence[Route]) -> list[int]:
    return [word for r in routes for region in (*r.send, *r.recv) for word in region]


def exchange_entries(call: Call, arena: Arena) -> Runner:
    nbytes = call.outputs[0].nbytes // call.size
    places = tuple(Region(peer * nbytes, 1, nbytes, nbytes) for peer in range(call.size))
    route = Route(0, 0, places, places, picks=1)  # the kernel puts in the chosen rows
    return PointerRunner(call.framework, _launcher(call, arena, [route], BYTES, None, CHOSEN=1))


def reduce_scatter(call: Call, arena: Arena) -> Runner:
    (x,), nbytes = call.inputs, call.outputs[0].nbytes
    sends = slices(x, call.params["dim"], call.params["sizes"])
    route = Route(0, 0, sends, (Region(0, 1, nbytes, nbytes),) * call.size)
    return PointerRunner(
        call.framework, _launcher(call, arena, [route], x.dtype, call.params["op"])
    )


def _launcher(
    call: Call, arena: Arena, routes: Sequence[Route], dtype: DType, op: str | None, **macros: int
) -> Callable[..., None]:
    function = arena.function("exchange", dtype, "exchange", REDUCES=int(op is not None), **macros)
    window = arena.round_bytes // arena.bulk_blocks // call.size // 512 * 512
    words = [0] * 3 * _MAX_ROUTES + [len(routes), window, REDUCE_OPS.index(op or "sum")]
    words += *_regions(routes), *[0] * 8 * call.size * (_MAX_ROUTES - len(routes))
    launch = PeerLaunch(arena, arena.bulk_blocks, _layout.THREADS, words)
    stream, live = arena.stream_getter(call), launch.words
    places = [(r.source, len(call.inputs) + r.target, r.picks) for r in routes]
    moves = [(word, at) for word, at in enumerate(chain(*places)) if at is not None]

    def run(*addresses: int) -> None:
        for word, at in moves:
            live[word] = addresses[at]
        launch(function, stream())

    run.words = live  # type: ignore[attr-defined]
    return run
