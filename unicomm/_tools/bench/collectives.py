"""The plain collectives: all-reduce in place, the others into a preallocated output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import unicomm as uc

from ..terminal import size_text
from .arrays import NumPyArrays
from .libraries import Declined, Library
from .timing import Case, Variant, matches


def collective_case(
    op: str, nbytes: int, world: uc.Group, arrays: NumPyArrays, libraries: Sequence[Library]
) -> Case:
    rank, size = world.rank, world.size
    unit = 1 if op == "all_reduce" else size
    count = unit * max(1, nbytes // arrays.itemsize // unit)
    length = count // size if op == "all_gather" else count

    def data(rank: int) -> Any:
        return np.random.default_rng(rank).integers(1, 8, length, np.int8).astype(np.float32)

    if op == "all_reduce":
        expected: Any = sum(map(data, range(size)))
    elif op == "all_gather":
        expected = np.concatenate([data(peer) for peer in range(size)])
    else:
        parts = np.stack([np.split(data(peer), size)[rank].copy() for peer in range(size)])
        expected = parts.sum(0) if op == "reduce_scatter" else parts.reshape(-1)

    # An all-reduce in place multiplies its values by W each time, so they start small and are
    # put back, off the clock, before they overflow.
    low, high = max(int(arrays.limits.minexp), -100), min(int(arrays.limits.maxexp), 100)
    in_place = op == "all_reduce"
    scale = 2.0**low if in_place else 1.0
    start = arrays.tensor(data(rank) * scale)
    x = arrays.tensor(data(rank))
    out = x if in_place else arrays.empty(len(expected))
    rounding = max(float(arrays.limits.eps), 2.0**-23) * size if "reduce" in op else 0.0

    def reset() -> None:
        out[...] = start if in_place else 0

    def is_right(result: object, calls: int) -> bool:
        repeats = calls if in_place else 1
        growth = scale * float(size) ** (repeats - 1)
        return matches(arrays.values(out), expected * growth, min(rounding * repeats, 0.5))

    nbytes = count * arrays.itemsize
    case = Case(op, size_text(nbytes), nbytes, nbytes * (1 + in_place) * (size - 1) / size)
    limit = int((high - low - 4) / math.log2(size)) if in_place and size > 1 else Variant.max_calls
    for library in libraries:
        try:
            calls = library.variants(op, x, out)
            case.contenders[library.name] = [
                Variant(call, is_right, reset, limit) for call in calls
            ]
        except Declined as reason:
            case.declined[library.name] = str(reason)
    return case
