"""Where to cut a GEMM so that a transfer hides behind it.

A gather has its own rows at once, and then gets those of the next ranks around the ring. A *place*
counts rows in that order. A scatter is the same backward in time: it makes the last piece first,
and its own rows last. Ranks may cut differently, so a cut may depend on this rank's own weight.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from unicomm.plugin import Call

from .overlap import TILE_ROWS, ring, share_of

#: An H100's operations a second, by the size of an element. A slower GPU cuts a little too often.
_FLOPS = {2: 800e12, 4: 50e12, 8: 50e12}
#: Its GEMMs make a tile of the product on each SM at a time, however few tiles are left.
_WAVE_TILES, _TILE_HEIGHT, _TILE_WIDTH = 132, 128, 256
_LAUNCH_SECONDS = 5e-6
#: What a GEMM costs the host. That counts in full up to a call of `_SHORT_SECONDS`, and less
#: in a longer one, where the host runs ahead.
_HOST_SECONDS, _SHORT_SECONDS = 25e-6, 500e-6
#: A schedule must also suit a link that is so much slower, as one's rate varies with its load.
_SLOWDOWN = 4 / 3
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


class _Schedule(NamedTuple):
    """Of the rows up to some place."""

    gemms: int
    #: The mean of the next two.
    end: float
    end_if_fast: float
    end_if_slow: float
    places: tuple[int, ...]


def cut(call: Call, own: range, bytes_per_second: float) -> list[Piece]:
    """The pieces for these of each rank's rows, in the order of a gather."""
    order, rows, pieces = ring(call), share_of(call).shape[0], []
    for start, stop in itertools.pairwise(_best_places(call, len(own), bytes_per_second)):
        parts = _parts(order, own, start, stop)
        pieces.append(Piece([p for p in parts if p.peer != call.rank], _merged(parts, rows)))
    return pieces


def _best_places(call: Call, rows: int, bytes_per_second: float) -> tuple[int, ...]:
    """The cuts, from 0 to W times `rows`."""
    share, total = share_of(call), call.size * rows
    width, itemsize = share.shape[1], share.dtype.itemsize
    is_gather = call.op == "gather_ahead"
    inner, columns = (width, call.params["columns"]) if is_gather else (call.params["inner"], width)
    row_seconds = width * itemsize / bytes_per_second
    wave_seconds = 2 * _WAVE_TILES * _TILE_HEIGHT * _TILE_WIDTH * inner / _FLOPS[itemsize]

    def product_seconds(height: int, gemms: int) -> float:
        tiles = -(-height // _TILE_HEIGHT) * -(-columns // _TILE_WIDTH)
        waves = 1 / 2 if 2 * tiles <= _WAVE_TILES else -(-tiles // _WAVE_TILES)  # of smaller tiles
        return (waves + (gemms - 1) / 2) * wave_seconds + gemms * _LAUNCH_SECONDS

    starts = range(0, rows, -(-total // (_MOST_PLACES * TILE_ROWS)) * TILE_ROWS)
    places = [*(first + at for first in range(0, total, rows) for at in starts), total]
    counts = _count_gemms(tuple(ring(call)), len(starts), rows == share.shape[0])
    shortest = max((total - rows) * row_seconds, product_seconds(total, 1))
    host_seconds = _HOST_SECONDS * min(1, _SHORT_SECONDS / shortest)

    # By place: the schedules that end sooner than any with fewer GEMMs.
    best = [[_Schedule(0, 0, 0, 0, (0,))]]
    for stop, gemms_from in zip(places[1:], counts[1:], strict=True):
        arrival, found = (stop - rows) * row_seconds, []
        for start, schedules, more in zip(places, best, gemms_from, strict=False):
            seconds = product_seconds(stop - start, more)
            for gemms, _, fast, slow, cuts in schedules:
                fast, slow = max(fast, arrival) + seconds, max(slow, arrival * _SLOWDOWN) + seconds
                found.append((gemms + more, (fast + slow) / 2, fast, slow, cuts))
        kept: list[_Schedule] = []
        for gemms, end, fast, slow, cuts in sorted(found):
            if not kept or end < kept[-1].end:
                kept.append(_Schedule(gemms, end, fast, slow, (*cuts, stop)))
        best.append(kept)
    return min(best[-1], key=lambda one: one.end + one.gemms * host_seconds).places


def _parts(order: Sequence[int], own: range, start: int, stop: int) -> list[Transfer]:
    """The rows between two places."""
    parts = []
    for step in range(start // len(own), -(-stop // len(own))):
        part = own[max(start - step * len(own), 0) : stop - step * len(own)]
        parts.append(Transfer(order[step], part.start, len(part)))
    return parts


def _merged(parts: list[Transfer], rows: int) -> list[slice]:
    runs: list[slice] = []
    for peer, first, count in sorted(parts):
        start = peer * rows + first
        joins = runs and runs[-1].stop == start
        runs.append(slice(runs.pop().start if joins else start, start + count))
    return runs


@functools.cache
def _count_gemms(order: tuple[int, ...], units: int, are_all_rows: bool) -> list[list[int]]:
    """By a piece's stop and start, in units of a rank's rows. A GEMM needs rows side by side."""
    pitch = units if are_all_rows else units + 1
    return [
        [len(_merged(_parts(order, range(units), start, stop), pitch)) for start in range(stop)]
        for stop in range(len(order) * units + 1)
    ]
