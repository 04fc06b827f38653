"""Where to cut a GEMM so that a transfer hides behind it.

A gather has its own rows at once, and then gets those of the next ranks around the ring, so that no
two ranks ask the same peer at once. A *place* counts rows in that order. A scatter is the same
backward in time: it makes the last piece first, and its own rows last.

Ranks may cut differently, so a cut may depend on this rank's own weight.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from unicomm.plugin import Call

from .overlap import TILE_ROWS, share_of

#: An H100's operations a second, by the size of an element. A slower GPU cuts a little too often.
_FLOPS = {2: 800e12, 4: 50e12, 8: 50e12}
#: One more GEMM takes the host this long. On the device it leaves a wave of tiles partly empty,
#: which costs more the longer its K is.
_GEMM_SECONDS, _WAVE_SECONDS_PER_K = 15e-6, 2.5e-9
#: Fewer pieces are preferred if they take no more than this longer.
_SLACK_SECONDS = 10e-6
_MOST_PLACES = 32


class Transfer(NamedTuple):
    peer: int
    #: Among that rank's rows.
    first: int
    rows: int


class Piece(NamedTuple):
    transfers: list[Transfer]
    #: Among all ranks' rows.
    gemms: list[slice]


class _Costs(NamedTuple):
    """In seconds."""

    row_transfer: float
    row_product: float
    gemm: float


def cut(call: Call, own: range, bytes_per_second: float) -> list[Piece]:
    """The pieces for these of each rank's rows, in the order of a gather."""
    share, size, rank = share_of(call), call.size, call.rank
    (rows, width), itemsize = share.shape, share.dtype.itemsize
    is_gather = call.op == "gather_ahead"
    other = call.params["columns" if is_gather else "inner"]
    costs = _Costs(
        width * itemsize / bytes_per_second,
        2 * width * other / _FLOPS[itemsize],
        _GEMM_SECONDS + _WAVE_SECONDS_PER_K * (width if is_gather else other),
    )
    places = _best_places(size, len(own), size - rank if len(own) == rows else None, costs)
    pieces = []
    for start, stop in itertools.pairwise(places):
        parts = []
        for step in range(start // len(own), -(-stop // len(own))):
            part = own[max(start - step * len(own), 0) : stop - step * len(own)]
            parts.append(Transfer((rank + step) % size, part.start, len(part)))
        pieces.append(Piece([p for p in parts if p.peer != rank], _merged(parts, rows)))
    return pieces


def _merged(parts: list[Transfer], rows: int) -> list[slice]:
    runs: list[slice] = []
    for peer, first, count in sorted(parts):
        start = peer * rows + first
        joins = runs and runs[-1].stop == start
        runs.append(slice(runs.pop().start if joins else start, start + count))
    return runs


@functools.lru_cache(256)
def _best_places(size: int, rows: int, wrap: int | None, costs: _Costs) -> list[int]:
    """From 0 to `size * rows`: the cuts with which the last GEMM ends soonest.

    A GEMM needs its rows side by side. They are, but for where the ring wraps after `wrap` ranks.
    With None, no two ranks' are.
    """
    step = -(-rows * size // (_MOST_PLACES * TILE_ROWS)) * TILE_ROWS
    total = size * rows
    places = [first + at for first in range(0, total, rows) for at in range(0, rows, step)]
    places.append(total)
    row_transfer, row_product, gemm = costs

    def duration(start: int, stop: int) -> float:
        if wrap is None:
            gaps = (stop - 1) // rows - start // rows
        else:
            gaps = start < wrap * rows < stop and stop - start < total
        # A GEMM of less than a tile waits for its weight.
        return (1 + gaps) * gemm + max(stop - start, TILE_ROWS) * row_product

    def ending(start: int, stop: int) -> float:
        return max(soonest[start], (stop - rows) * row_transfer) + duration(start, stop)

    soonest = {0: 0.0}
    for stop in places[1:]:
        soonest[stop] = min(ending(start, stop) for start in soonest)

    cuts, deadline = [total], soonest[total] + _SLACK_SECONDS
    while stop := cuts[0]:
        deadline = max(deadline, soonest[stop])  # against rounding
        start = next(start for start in places if ending(start, stop) <= deadline)
        deadline -= duration(start, stop)
        cuts.insert(0, start)
    return cuts
