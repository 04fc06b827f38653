"""The slices into which a quantised reduction cuts its input, one for each rank to sum."""

from __future__ import annotations

from itertools import accumulate
from math import prod
from typing import NamedTuple

from unicomm.plugin import Call

from ._layout import ceil_div, round_up


class Slice(NamedTuple):
    """Slice of quantized.cu, and then its elements once the rows are padded to whole blocks."""

    first: int
    rows: int
    width: int
    group_rows: int
    padded: int


def quantized_slices(call: Call) -> tuple[list[Slice], int]:
    """Also gives the elements from one group of a slice's rows to the next."""
    (x,), block = call.inputs, 32 if call.params["quant"].startswith("mxfp8") else 128
    if call.op == "all_reduce":
        share = ceil_div(x.numel, call.size * block) * block
        shape, dim = [x.numel], 0
        sizes = [min(share, max(x.numel - rank * share, 0)) for rank in range(call.size)]
    else:
        shape, dim, sizes = [*x.shape], call.params["dim"], call.params["sizes"]
    groups, unit = prod(shape[:dim]), prod(shape[dim + 1 :])
    slices = []
    for start, length in zip(accumulate(sizes, initial=0), sizes, strict=False):
        width = length if dim == len(shape) - 1 else shape[-1]
        if width % block == 0:  # no block then spans two rows, so a group can count as one
            width = length * unit
        if not groups * length * unit:
            # The kernel always takes the first row, and reads a run of it even if it has no width.
            slices.append(Slice(0, 0, 0, 0, 0))
            continue
        group_rows = length * unit // width
        rows = groups * group_rows
        slices.append(Slice(start * unit, rows, width, group_rows, rows * round_up(width, block)))
    return slices, shape[dim] * unit
