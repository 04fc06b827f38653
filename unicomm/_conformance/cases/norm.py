"""The fused all-reduce, residual add and RMSNorm."""

from __future__ import annotations

import numpy as np

import unicomm as uc

from .. import dense
from ..case import WITH_AUTOGRAD, case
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


@case(dtype=["bfloat16", "float32"], sizes=[2, 3])
def the_results_may_overwrite_the_inputs(me: Rank, dtype: str) -> None:
    for shape in ([3, 45], [300, 4096]):
        parts, residual = me.each(shape, dtype), me.random(shape, dtype)
        weight, total = me.random(shape[-1:], dtype), sum(map(wide, parts)) + wide(residual)
        for places in ((0, 1), (1, 0), (2, 0)):
            tensors = [me.tensor(each.copy()) for each in (parts[me.rank], residual, residual)]
            out = tensors[places[0]], tensors[places[1]]
            x, given, _ = tensors
            normed, h = uc.all_reduce_rmsnorm(x, given, me.tensor(weight), out=out, group=me.group)
            assert normed is out[0]
            assert h is out[1]
            me.assert_close(normed, dense.rmsnorm(total, wide(weight), 1e-6), dtype)
            me.assert_close(h, total, dtype)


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


@case(dtype=["bfloat16", "float32"], sizes=[2])
def the_offset_joins_the_weight_before_any_rounding(me: Rank, dtype: str) -> None:
    parts, residual, weight = me.each([3, 45], dtype), me.random([3, 45]), me.random([45], dtype)
    inputs = me.mine(parts), me.tensor(residual), me.tensor(weight)
    normed, h = uc.all_reduce_rmsnorm(*inputs, weight_offset=-0.5, group=me.group)
    total = sum(map(wide, parts)) + residual
    me.assert_close(h, total, dtype)
    me.assert_close(normed, dense.rmsnorm(total, wide(weight) - 0.5, 1e-6), dtype)
    # Rounded to bfloat16, 1 + 2**-8 would be 1, and the result 1.5.
    x, zeros, weight = (np.array(v, dtype) for v in ([1.5] + [0] * 8, [0] * 9, [2**-8] * 9))
    inputs = me.tensor(x if me.rank else zeros), me.tensor(zeros), me.tensor(weight)
    normed, _ = uc.all_reduce_rmsnorm(*inputs, eps=0.75, weight_offset=1, group=me.group)
    me.assert_close(normed, wide(x) * (1 + 2**-8), dtype)
    assert me.numpy(normed)[0] > 1.5


@case(dtype=["bfloat16", "float32"], sizes=[2], any_size=True)
def quant_gives_the_quantised_form_of_the_plain_result(me: Rank, dtype: str) -> None:
    for quant, shape in (
        ("fp8", [3, 1024]),
        ("fp8_pow2", [2, 3, 141]),
        ("mxfp8", [5, 45]),
        ("mxfp8_ceil", [0, 64]),
    ):
        inputs = [me.mine(me.each(dims, dtype)) for dims in (shape, shape, shape[-1:])]
        plain, total = uc.all_reduce_rmsnorm(*inputs, weight_offset=1, group=me.exact)
        normed, h = uc.all_reduce_rmsnorm(*inputs, weight_offset=1, quant=quant, group=me.exact)
        assert type(normed) is (uc.FP8 if quant.startswith("fp8") else uc.MXFP8)
        for found, expected in zip(normed, dense.quantize_as(quant, me.numpy(plain)), strict=True):
            me.assert_same(found, expected)
        me.assert_same(h, me.numpy(total))


@case(frameworks=WITH_AUTOGRAD, sizes=[2])
def with_quant_gradients_pass_through_h_alone(me: Rank) -> None:
    x, residual, weight = (me.mine(me.each(dims), grad=True) for dims in ([2, 8], [2, 8], [8]))
    _, h = uc.all_reduce_rmsnorm(x, residual, weight, quant="fp8", group=me.group)
    factors = me.each([2, 8])
    (h * me.mine(factors)).sum().backward()
    me.assert_close(x.grad, sum(factors))
    me.assert_close(residual.grad, factors[me.rank])
