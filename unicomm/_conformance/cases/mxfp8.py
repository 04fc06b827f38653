"""MXFP8, and the ops that move it."""

from __future__ import annotations

from typing import Any

import numpy as np

import unicomm as uc

from .. import dense
from ..case import case
from ..dense import Parts, through_mxfp8, wide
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
    with np.errstate(over="ignore"):
        expected = dense.dequantize(data, scales).astype(np.float32).astype(dtype)
    q = uc.MXFP8(me.tensor(data), me.tensor(scales))
    me.assert_same(uc.mxfp8_dequantize(q, me.kit.dtype(dtype)), expected)


@case(sizes=[1])
def a_block_with_nan_or_infinity_becomes_nan(me: Rank) -> None:
    x = np.ones((3, 64), np.float32)
    x[:, 5] = np.nan, np.inf, -np.inf
    q = uc.mxfp8_quantize(me.tensor(x))
    me.assert_same(q.scales, np.array([[255, 119]] * 3, np.uint8))
    x[:, :32] = np.nan
    np.testing.assert_array_equal(me.numpy(uc.mxfp8_dequantize(q)), x)


def blocks_then_a_tail(size: int) -> list[int]:
    return ([32] * size + [64, 0, 32, 7])[-size:]


@case()
def all_gather(me: Rank) -> None:
    for dim, sizes in ((0, dense.uneven(me.size)), (1, blocks_then_a_tail(me.size))):
        parts = [me.random((n, 45) if dim == 0 else (3, n)) for n in sizes]
        found = uc.all_gather(me.quantized(parts[me.rank]), dim=dim, sizes=sizes, group=me.group)
        assert type(found) is uc.MXFP8
        for tensor, part in zip(found, dense.quantize(np.concatenate(parts, dim)), strict=True):
            me.assert_same(tensor, part)


@case(which=["a", "b", "ab"])
def matmuls(me: Rank, which: str) -> None:
    def operand(name: str, parts: Parts) -> tuple[Any, Parts]:
        if name in which:
            return me.quantized(parts[me.rank]), [wide(through_mxfp8(part)) for part in parts]
        return me.mine(parts), [*map(wide, parts)]

    a, lefts = operand("a", me.each([me.size, 2, 70], "bfloat16"))
    b, rights = operand("b", me.each([5, 70], "bfloat16"))
    y, gathered = uc.all_gather_matmul(a, b, trans_b=True, return_gathered=True, group=me.group)
    me.assert_close(y, np.concatenate(lefts) @ rights[me.rank].T, "bfloat16")
    gathered = uc.mxfp8_dequantize(gathered, "bfloat16") if "a" in which else gathered
    me.assert_same(gathered, np.concatenate(lefts).astype("bfloat16"))
    y = uc.matmul_reduce_scatter(a, b, trans_b=True, out_dtype="float32", group=me.group)
    total: Any = sum(left @ right.T for left, right in zip(lefts, rights, strict=True))
    me.assert_close(y, total[me.rank, None])


@case([("float32", "sum"), ("bfloat16", "avg")])
def quantized_reduce_scatter(me: Rank, dtype: str, op: str) -> None:
    ragged, blocks = dense.uneven(me.size), blocks_then_a_tail(me.size)
    for dim, sizes, other in (
        (0, ragged, 45),
        (1, ragged, 3),
        (1, blocks, 3),
        (0, [9] * me.size, 0),
    ):
        parts = me.each((sum(sizes), other) if dim == 0 else (other, sum(sizes)), dtype)
        options: dict[str, Any] = {"dim": dim, "sizes": sizes, "op": op, "quant": "mxfp8"}
        wire = [through_mxfp8(dense.cut(part, sizes, dim)[me.rank]) for part in parts]
        found = uc.reduce_scatter(me.mine(parts), **options, group=me.group)
        me.assert_same(found, dense.reduce(wire, op).astype(dtype))


@case([("float32", "avg"), ("float16", "sum")])
def quantized_all_reduce(me: Rank, dtype: str, op: str) -> None:
    for shape in ([], [0], [7, 15], [600_001]):
        parts = me.each(shape, dtype)
        total = dense.reduce([through_mxfp8(part.ravel()) for part in parts], op)
        x, expected = me.mine(parts), through_mxfp8(total).astype(dtype).reshape(shape)
        me.assert_same(uc.all_reduce(x, op=op, quant="mxfp8", group=me.group), expected)
    x = me.mine(parts)[7, ...]  # a 0-d view into a larger tensor
    uc.all_reduce(x, op=op, quant="mxfp8", out=x, group=me.group)
    total = dense.reduce([through_mxfp8(part[7:8]) for part in parts], op)
    me.assert_same(x, through_mxfp8(total).astype(dtype)[0])
