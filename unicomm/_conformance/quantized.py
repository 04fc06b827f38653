"""The checks that hold for every value of `quant=`."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

import unicomm as uc

from . import dense
from .rank import Rank


def blocks_then_a_tail(size: int, quant: str) -> list[int]:
    """A length for each rank. Only the last one's is no whole number of blocks."""
    block = 128 if quant.startswith("fp8") else 32
    return ([block] * size + [2 * block, 0, block, 7])[-size:]


def matmul_operand(
    me: Rank, quant: str | None, parts: dense.Parts, layout: str = "dense"
) -> tuple[Any, dense.Parts]:
    """This rank's operand, quantised or else in that layout, and what every rank's stands for."""
    if quant is None:
        return me.mine(parts, layout), [*map(dense.wide, parts)]
    values = [dense.wide(dense.through(quant, part)) for part in parts]
    return me.quantized(parts[me.rank], quant), values


def check_reduce_scatter(me: Rank, quant: str, dtype: str, op: str) -> None:
    ragged, blocks = dense.uneven(me.size), blocks_then_a_tail(me.size, quant)
    for dim, sizes, other in (
        (0, ragged, 145),
        (1, ragged, 3),
        (1, [45 * length for length in ragged], 3),
        (1, blocks, 3),
        (0, [9] * me.size, 0),
    ):
        parts = me.each((sum(sizes), other) if dim == 0 else (other, sum(sizes)), dtype)
        options: dict[str, Any] = {"dim": dim, "sizes": sizes, "op": op, "quant": quant}
        wire = [
            dense.through_reduction(quant, dense.cut(part, sizes, dim)[me.rank]) for part in parts
        ]
        found = uc.reduce_scatter(me.mine(parts), **options, group=me.group)
        me.assert_same(found, dense.reduce(wire, op).astype(dtype))


def check_all_reduce(me: Rank, quant: str, dtype: str, op: str, longest: int) -> None:
    def expected(parts: dense.Parts) -> dense.Array:
        total = dense.reduce([dense.through_reduction(quant, part.ravel()) for part in parts], op)
        return dense.through_reduction(quant, total).astype(dtype).reshape(parts[0].shape)

    for shape in ([], [0], [7, 15], [longest]):
        parts = me.each(shape, dtype)
        found = uc.all_reduce(me.mine(parts), op=op, quant=quant, group=me.group)
        me.assert_same(found, expected(parts))
    x = me.mine(parts)[7, ...]  # a 0-d view into a larger tensor
    uc.all_reduce(x, op=op, quant=quant, out=x, group=me.group)
    me.assert_same(x, expected([part[7, ...] for part in parts]))


def check_ends_of_the_range(me: Rank, quant: str) -> None:
    """What has a finite result gets one, and only that. Tiny gradients do not become zeros."""
    options: dict[str, Any] = {"quant": quant, "group": me.group}
    back: Any = uc.fp8_dequantize if quant.startswith("fp8") else uc.mxfp8_dequantize

    def assert_near(found: Any, expected: Any) -> None:
        np.testing.assert_allclose(dense.wide(me.numpy(found)), expected, rtol=1 / 4)

    for dtype in ("float16", "bfloat16", "float32"):
        x = np.array([1, -1, 0.99, -0.97] * me.size) * float(ml_dtypes.finfo(dtype).max)
        whole = me.tensor(x.astype(dtype))
        assert_near(back(me.quantized(x.astype(dtype), quant), me.kit.dtype(dtype)), x)
        for op, share in (("sum", me.rank == 0), ("sum", 0.99 / me.size), ("avg", 1)):
            mine = me.tensor((x * share).astype(dtype))
            for reduce, expected in ((uc.all_reduce, x), (uc.reduce_scatter, x[:4])):
                assert_near(reduce(mine, op=op, **options), expected)
        if me.size > 1:  # a loss scaler must still see a real overflow
            assert not np.isfinite(dense.wide(me.numpy(uc.all_reduce(whole, **options)))).any()
    for dtype, tiny in (("float16", 2**-20), ("bfloat16", 1e-10), ("float32", 1e-34)):
        x = np.array([1, -0.5] * me.size) * tiny
        assert_near(uc.all_reduce(me.tensor(x.astype(dtype)), **options), x * me.size)
        assert_near(uc.reduce_scatter(me.tensor(x.astype(dtype)), **options), x[:2] * me.size)
