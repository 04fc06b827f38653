"""Launches kernels/cuda/exchange.cu."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from itertools import chain

from _unicomm_shared.gpu.streams import capture_of
from unicomm.plugin import Call, PointerRunner, Region, Route, Runner, slices

from ._arena import Arena, padded
from ._kernels import BYTES, REDUCE_OPS
from ._launch import FittedLaunch
from ._layout import MAX_RANKS, MOST_PLAIN_BYTES, THREADS, VECTOR_BYTES, ceil_div

_MAX_ROUTES = 4
# Words of Args.
_IS_PLAIN = 3 * _MAX_ROUTES
_REGISTERED = _IS_PLAIN + 5 + _MAX_ROUTES
_REGIONS_AT = _REGISTERED + 1 + MAX_RANKS
_SOURCE_AT = slice(_REGISTERED + 1, _REGIONS_AT)
_RUN_BYTES = 32 * VECTOR_BYTES


def exchange(call: Call, arena: Arena) -> Runner:
    routes, knows_longest = call.params["routes"], call.params.get("knows_longest", False)
    batches = [
        _Exchange(call, arena, routes[first : first + _MAX_ROUTES], knows_longest).run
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
    shared = functools.cache(lambda: _Exchange(call, arena, routes, keeps_regions=False))

    def rerouted(routes: Sequence[Route]) -> Runner:
        launch, words = shared(), _regions(routes)

        def run(*addresses: int) -> None:
            regions.pack_into(launch.words, 8 * _REGIONS_AT, *words)
            launch.run(*addresses)

        return arena.releasing_stream(PointerRunner(call.framework, run))

    return rerouted


def _regions(routes: Sequence[Route]) -> list[int]:
    return [word for r in routes for region in (*r.send, *r.recv) for word in region]


def exchange_entries(call: Call, arena: Arena) -> Runner:
    nbytes = call.outputs[0].nbytes // call.size
    places = tuple(Region(peer * nbytes, 1, nbytes, nbytes) for peer in range(call.size))
    route = Route(0, 0, places, places, picks=1)  # the kernel puts in the chosen rows
    return PointerRunner(call.framework, _Exchange(call, arena, [route], is_chosen=True).run)


def reduce_scatter(call: Call, arena: Arena) -> Runner:
    (x,), nbytes = call.inputs, call.outputs[0].nbytes
    sends = slices(x, call.params["dim"], call.params["sizes"])
    route = Route(0, 0, sends, (Region(0, 1, nbytes, nbytes),) * call.size)
    reduce = _Exchange(call, arena, [route], knows_longest=True, op=call.params["op"])
    return PointerRunner(call.framework, reduce.run)


class _Exchange:
    """One launch. It pushes if every rank knows that all regions are short."""

    def __init__(
        self,
        call: Call,
        arena: Arena,
        routes: Sequence[Route],
        knows_longest: bool = False,
        *,
        op: str | None = None,
        is_chosen: bool = False,
        keeps_regions: bool = True,
    ) -> None:
        longest = [*map(_longest, routes)] if knows_longest else [0] * len(routes)
        runs = sum(ceil_div(nbytes, _RUN_BYTES) for nbytes in longest)
        if pushes := 0 < runs <= _most_runs(arena):
            teams = _teams_in_a_block(arena, runs)
            blocks, threads = ceil_div(runs, teams), 32 * call.size * teams
        else:
            blocks, threads = arena.bulk_blocks, THREADS
        absent = [0] * (_MAX_ROUTES - len(routes))
        window = arena.round_bytes // arena.bulk_blocks // call.size // 512 * 512
        words = [0] * 3 * _MAX_ROUTES + [0, len(routes), window, REDUCE_OPS.index(op or "sum")]
        words += runs, *longest, *absent, 0, *padded([]), *_regions(routes), *absent * 8 * call.size
        self._launch = FittedLaunch(arena, blocks, words, threads=threads)
        is_simple = keeps_regions and op in (None, "sum")
        self._has_runs = is_simple and _has_plain_runs(routes, "send", "recv")
        dtype = call.inputs[0].dtype if op else BYTES
        self._general, self._plain = (
            arena.function("exchange", dtype, name, REDUCES=int(bool(op)), CHOSEN=int(is_chosen))
            for name in (("push", "push_plain") if pushes else ("exchange", "exchange"))
        )
        self.words, self._arena, self._stream = self._launch.words, arena, arena.stream_getter(call)
        places = [(r.source, len(call.inputs) + r.target, r.picks) for r in routes]
        self._moves = [(word, at) for word, at in enumerate(chain(*places)) if at is not None]
        lends = keeps_regions and not pushes and _has_plain_runs(routes, "send")
        self._lent_bytes = call.inputs[routes[0].source].nbytes if lends else 0

    def run(self, *addresses: int) -> None:
        words, arena, stream = self.words, self._arena, self._stream()
        for word, at in self._moves:
            words[word] = addresses[at]
        if nbytes := self._lent_bytes:
            source = 0 if words[0] % VECTOR_BYTES else words[0]
            if arena.segments:
                words[_SOURCE_AT] = arena.seen_at(source, nbytes)
            notes = arena.peers.notes_graphs and source and capture_of(stream) is not None
            words[_REGISTERED] = arena.graphs.entry(source, source, nbytes) if notes else 0
        words[_IS_PLAIN] = is_plain = self._has_runs and not (words[0] | words[1]) % VECTOR_BYTES
        self._launch(self._plain if is_plain else self._general, stream)


def _longest(route: Route) -> int:
    return max(region.nbytes for region in (*route.send, *route.recv))


def _most_runs(arena: Arena) -> int:
    """What the grid pushes at once. A second turn would cost another trip to the peers."""
    return arena.blocks * (THREADS // 32 // arena.peers.size)


def _teams_in_a_block(arena: Arena, runs: int) -> int:
    """The last SMs gain the least, so blocks grow to eight warps before they take those."""
    on_half = min(ceil_div(2 * runs, arena.blocks), 8 // arena.peers.size)
    return max(ceil_div(runs, arena.blocks), on_half)


def _has_plain_runs(routes: Sequence[Route], *sides: str) -> bool:
    """Whether there is one route, whose regions on those sides are runs of whole vectors."""
    route, *others = routes
    regions = [region for side in sides for region in getattr(route, side)]
    if others or route.picks is not None or any(r.nbytes >= MOST_PLAIN_BYTES for r in regions):
        return False
    return all(r.rows == 1 and not (r.offset | r.row_bytes) % VECTOR_BYTES for r in regions)
