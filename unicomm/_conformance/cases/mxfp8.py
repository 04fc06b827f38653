"""MXFP8, and the ops that move it."""

from __future__ import annotations

from typing import Any

import numpy as np

import unicomm as uc

from .. import dense
from ..case import case
from ..dense import through_mxfp8
from ..quantized import (
    blocks_then_a_tail,
    check_all_reduce,
    check_ends_of_the_range,
    check_reduce_scatter,
    matmul_operand,
)
from ..rank import Rank
from ..tensors import FLOATS, LAYOUTS


@case(sizes=[1])
def shapes_and_layouts(me: Rank) -> None:
    for index, shape in enumerate(([1], [3, 31], [2, 3, 33], [300, 1000], [0, 32], [4, 0])):
        x = me.random(shape, "bfloat16")
        expected = dense.quantize(x)
        for found, part in zip(
            uc.mxfp8_quantize(me.tensor(x, LAYOUTS[index % 4])), expected, strict=True
        ):
            me.assert_same(found, part)
        q = uc.MXFP8(*(me.tensor(part, LAYOUTS[index % 4]) for part in expected))
        me.assert_same(uc.mxfp8_dequantize(q), through_mxfp8(x))


@case(dtype=FLOATS, sizes=[1])
def dequantize_every_code_at_every_scale(me: Rank, dtype: str) -> None:
    codes = np.array([code for code in range(256) if code & 0x7F != 0x7F], np.uint8)
    data, scales = np.tile(codes, (255, 1)), np.arange(255, dtype=np.uint8)[:, None].repeat(8, 1)
    factors = np.ldexp(np.float32(1), scales[:, :1].astype(np.int32) - 127)
    expected = dense.dequantized_sum(data[None], factors, dtype)
    q = uc.MXFP8(me.tensor(data), me.tensor(scales))
    me.assert_same(uc.mxfp8_dequantize(q, me.kit.dtype(dtype)), expected)


@case(quant=("mxfp8", "mxfp8_ceil"), sizes=[2], any_size=True)
def the_ends_of_the_range(me: Rank, quant: str) -> None:
    check_ends_of_the_range(me, quant)


@case(sizes=[1])
def a_block_with_nan_or_infinity_becomes_nan(me: Rank) -> None:
    x = np.ones((3, 64), np.float32)
    x[:, 5] = np.nan, np.inf, -np.inf
    q = uc.mxfp8_quantize(me.tensor(x))
    me.assert_same(q.scales, np.array([[255, 119]] * 3, np.uint8))
    x[:, :32] = np.nan
    np.testing.assert_array_equal(me.numpy(uc.mxfp8_dequantize(q)), x)


@case()
def all_gather(me: Rank) -> None:
    for dim, sizes in ((0, dense.uneven(me.size)), (1, blocks_then_a_tail(me.size, "mxfp8"))):
        parts = [me.random((n, 45) if dim == 0 else (3, n)) for n in sizes]
        found = uc.all_gather(me.quantized(parts[me.rank]), dim=dim, sizes=sizes, group=me.group)
        assert type(found) is uc.MXFP8
        for tensor, part in zip(found, dense.quantize(np.concatenate(parts, dim)), strict=True):
            me.assert_same(tensor, part)


@case(which=["a", "b", "ab"])
def matmuls(me: Rank, which: str) -> None:
    quant_a, quant_b = ("mxfp8" if name in which else None for name in "ab")
    a, lefts = matmul_operand(me, quant_a, me.each([me.size, 2, 70], "bfloat16"))
    b, rights = matmul_operand(me, quant_b, me.each([5, 70], "bfloat16"))
    y, gathered = uc.all_gather_matmul(a, b, trans_b=True, return_gathered=True, group=me.group)
    me.assert_close(y, np.concatenate(lefts) @ rights[me.rank].T, "bfloat16")
    gathered = uc.mxfp8_dequantize(gathered, "bfloat16") if "a" in which else gathered
    me.assert_same(gathered, np.concatenate(lefts).astype("bfloat16"))
    y = uc.matmul_reduce_scatter(a, b, trans_b=True, out_dtype="float32", group=me.group)
    total: Any = sum(left @ right.T for left, right in zip(lefts, rights, strict=True))
    me.assert_close(y, total[me.rank, None])


@case([("float32", "sum"), ("bfloat16", "avg")])
def quantized_reduce_scatter(me: Rank, dtype: str, op: str) -> None:
    check_reduce_scatter(me, "mxfp8", dtype, op)


@case([("float32", "avg"), ("float16", "sum")])
def quantized_all_reduce(me: Rank, dtype: str, op: str) -> None:
    check_all_reduce(me, "mxfp8", dtype, op, longest=600_001)


@case()
def reductions_whose_scales_round_up(me: Rank) -> None:
    check_reduce_scatter(me, "mxfp8_ceil", "bfloat16", "sum")
    check_all_reduce(me, "mxfp8_ceil", "float32", "avg", longest=1001)
