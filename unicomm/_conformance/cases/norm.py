"""The fused all-reduce, residual add and RMSNorm."""

from __future__ import annotations

import numpy as np

import unicomm as uc

from .. import dense
from ..case import case
from ..dense import wide
from ..rank import Rank
from ..tensors import FLOATS


@case(dtype=FLOATS)
def against_the_formula(me: Rank, dtype: str) -> None:
    for shape, eps in (([1], 0.5), ([2, 3, 45], 1e-6), ([70, 2049], 0)):
        parts, residual = me.each(shape, dtype), me.each(shape, dtype)[me.rank]
        weight = me.each(shape[-1:], dtype)[me.rank]
        arrays = parts[me.rank], residual, weight
        inputs = [me.tensor(array, me.layout) for array in arrays]
        group = me.group if eps else me.exact
        normed, h = uc.all_reduce_rmsnorm(*inputs, eps=eps, group=group)
        total = sum(map(wide, parts)) + wide(residual)
        me.assert_close(normed, dense.rmsnorm(total, wide(weight), eps), dtype)
        me.assert_close(h, total, dtype)
        if not eps:
            me.assert_same(h, dense.reduce([*parts, residual]))
        for tensor, array in zip(inputs, arrays, strict=True):
            me.assert_same(tensor, array)


@case(other=["float32", "float16", "float64"], sizes=[2])
def residual_and_weight_may_have_another_dtype(me: Rank, other: str) -> None:
    parts, residual, weight = (
        me.each([3, 20], "bfloat16"),
        me.random([3, 20], other),
        me.random([20], other),
    )
    inputs = me.mine(parts), me.tensor(residual), me.tensor(weight)
    normed, h = uc.all_reduce_rmsnorm(*inputs, group=me.group)
    total = sum(map(wide, parts)) + residual
    me.assert_close(h, total, "bfloat16")
    me.assert_close(normed, dense.rmsnorm(total, weight, 1e-6), "bfloat16")


@case(sizes=[2])
def the_sum_is_not_rounded_before_the_residual(me: Rank) -> None:
    x, residual, weight = (np.array([v], "bfloat16") for v in ([256, 1][me.rank], -256, 2))
    normed, h = uc.all_reduce_rmsnorm(*map(me.tensor, (x, residual, weight)), group=me.group)
    me.assert_same(h, np.array([1], "bfloat16"))
    me.assert_same(normed, np.array([2], "bfloat16"))


@case(sizes=[2])
def zeros_and_nothing(me: Rank) -> None:
    for shape in ([2, 4], [0, 4], [2, 0]):
        zeros = np.zeros(shape, np.float16)
        inputs = me.tensor(zeros), me.tensor(zeros), me.tensor(np.ones(shape[1], np.float16))
        for found in uc.all_reduce_rmsnorm(*inputs, group=me.group):
            me.assert_same(found, zeros)
