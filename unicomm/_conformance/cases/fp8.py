"""FP8, and the ops that move it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import unicomm as uc

from .. import dense
from ..case import WITH_AUTOGRAD, case
from ..dense import Parts, wide
from ..quantized import (
    blocks_then_a_tail,
    check_all_reduce,
    check_ends_of_the_range,
    check_reduce_scatter,
    matmul_operand,
)
from ..rank import Rank
from ..tensors import FLOATS, LAYOUTS
from .matmul import products


@case(sizes=[1])
def shapes_and_layouts(me: Rank) -> None:
    for index, shape in enumerate(([1], [3, 127], [2, 3, 129], [30, 1000], [0, 128], [4, 0])):
        x, layout = me.random(shape, FLOATS[index % 3]), LAYOUTS[index % 4]
        for power_of_two in (False, True):
            data, scales = dense.quantize_fp8(x, power_of_two)
            found = uc.fp8_quantize(me.tensor(x, layout), power_of_two=power_of_two)
            me.assert_same(found.data, data)
            me.assert_same(found.scales, scales)
        q = uc.FP8(me.tensor(data, layout), me.tensor(scales, layout))
        me.assert_same(uc.fp8_dequantize(q), dense.dequantize_fp8(data, scales))


@case(sizes=[1])
def dequantize_every_code(me: Rank) -> None:
    codes = np.array([code for code in range(256) if code & 0x7F != 0x7F], np.uint8)
    exponents = np.arange(-149, 127)[:, None]
    data = np.tile(codes, (len(exponents), 1))
    scales = np.ldexp(me.rng.uniform(1, 2, (len(exponents), 2)), exponents).astype(np.float32)
    q = uc.FP8(me.tensor(data), me.tensor(scales))
    for dtype in FLOATS:
        expected = dense.dequantized_sum(data[None], scales.repeat(128, -1)[:, : len(codes)], dtype)
        me.assert_same(uc.fp8_dequantize(q, me.kit.dtype(dtype)), expected)


@case(sizes=[1])
def a_block_with_nan_or_infinity_becomes_nan(me: Rank) -> None:
    x = np.full((3, 256), 448, np.float32)
    x[:, 5] = np.nan, np.inf, -np.inf
    q = uc.fp8_quantize(me.tensor(x))
    me.assert_same(q.scales, np.array([[0x7FFFFFFF, 0x3F800000]] * 3, np.uint32).view(np.float32))
    me.assert_same(q.data, np.array([[0x7F] * 128 + [0x7E] * 128] * 3, np.uint8))
    x[:, :128] = np.nan
    np.testing.assert_array_equal(me.numpy(uc.fp8_dequantize(q)), x)


@case()
def all_gather(me: Rank) -> None:
    for dim, sizes in ((0, dense.uneven(me.size)), (1, blocks_then_a_tail(me.size, "fp8"))):
        parts = [me.random((n, 145) if dim == 0 else (3, n)) for n in sizes]
        x = me.quantized(parts[me.rank], "fp8")
        found = uc.all_gather(x, dim=dim, sizes=sizes, group=me.group)
        assert type(found) is uc.FP8
        for tensor, part in zip(found, dense.quantize_fp8(np.concatenate(parts, dim)), strict=True):
            me.assert_same(tensor, part)


@case()
def matmuls(me: Rank) -> None:
    """The float32 results would show an operand that had been rounded to bfloat16."""
    options: dict[str, Any] = {"trans_b": True, "group": me.group}
    for quants in (("fp8", None), (None, "fp8"), ("mxfp8", "fp8"), ("fp8", "fp8_pow2")):
        a, lefts = matmul_operand(me, quants[0], me.each([me.size, 2, 170], "bfloat16"))
        b, rights = matmul_operand(me, quants[1], me.each([5, 170], "bfloat16"))
        product = np.concatenate(lefts) @ rights[me.rank].T
        me.assert_close(uc.all_gather_matmul(a, b, out_dtype="float32", **options), product)
        total: Any = sum(left @ right.T for left, right in zip(lefts, rights, strict=True))
        y = uc.matmul_reduce_scatter(a, b, out_dtype="float32", **options)
        me.assert_close(y, total[me.rank, None])
    y, gathered = uc.all_gather_matmul(a, b, return_gathered=True, **options)
    me.assert_close(y, product, "bfloat16")
    me.assert_same(uc.fp8_dequantize(gathered), np.concatenate(lefts).astype(np.float32))


@case([(16, 128), (3, 384)], sizes=[2], any_size=True)
def matmuls_that_fit_an_fp8_gemm(me: Rank, rows: int, inner: int) -> None:
    """Scales differ widely, so that one in the wrong place shows."""

    def operand(*shape: int) -> tuple[uc.FP8, Parts]:
        blocks = (*shape, inner // 128)
        parts = [
            part * 2 ** me.rng.uniform(-2, 2, blocks).astype(np.float32).repeat(128, -1)
            for part in me.each([*shape, inner])
        ]
        pair = dense.quantize_fp8(parts[me.rank])
        given = uc.FP8(*(me.tensor(part, ["offset", "transposed"][me.rank % 2]) for part in pair))
        return given, [dense.through("fp8", part) for part in parts]

    (a, lefts), (b, rights), bias = operand(me.size, rows), operand(48), 50 * me.random([48])
    for op, expected in products(me, lefts, [right.T for right in rights], bias):
        found = op(a, b, bias=me.tensor(bias), trans_b=True, group=me.group)
        me.assert_close(found, expected, "bfloat16")


@case([(144, 300), (256, 512)], sizes=[2], any_size=True)
def scales_for_a_tensor_a_row_or_a_tile(me: Rank, columns: int, inner: int) -> None:
    """Each rank has another kind. The second shape fits an FP8 GEMM."""
    kinds = ("tensor", "row", "block", "tile")

    def operand(names: Sequence[str], *shape: int) -> tuple[uc.FP8, Parts]:
        pairs, values, rows = [], [], math.prod(shape)
        for rank in range(me.size):
            kind = names[rank % len(names)]
            down = {"tensor": rows, "tile": 128}.get(kind, 1)
            along = 128 if kind in ("block", "tile") else inner
            codes = me.random([*shape, inner]).astype("float8_e4m3fn")
            scales = np.float32(2 ** me.rng.uniform(-2, 2, (-(-rows // down), -(-inner // along))))
            factors = scales.repeat(down, 0).repeat(along, 1)[:rows, :inner]
            values.append(codes.astype(np.float32) * factors.reshape(codes.shape))
            form = {"tensor": (1,), "tile": scales.shape}.get(kind, (*shape, -1))
            pairs.append((codes.view(np.uint8), scales.reshape(form)))
        return uc.FP8(*map(me.tensor, pairs[me.rank])), values

    for turn in range(len(kinds)):
        order = kinds[turn:] + kinds[:turn]
        a, lefts = operand([kind for kind in order[::-1] if kind != "tile"], me.size, 3)
        b, rights = operand(order, columns)
        for op, expected in products(me, [*map(wide, lefts)], [wide(right).T for right in rights]):
            me.assert_close(op(a, b, trans_b=True, out_dtype="float32", group=me.group), expected)
            me.assert_close(op(a, b, trans_b=True, group=me.group), expected, "bfloat16")
        _, gathered = uc.all_gather_matmul(a, b, trans_b=True, return_gathered=True, group=me.group)
        me.assert_same(uc.fp8_dequantize(gathered), np.concatenate(lefts))


@case([("fp8", "bfloat16", "avg"), ("fp8_pow2", "float32", "sum")])
def quantized_reductions(me: Rank, quant: str, dtype: str, op: str) -> None:
    check_reduce_scatter(me, quant, dtype, op)
    check_all_reduce(me, quant, dtype, op, longest=5001)


@case(quant=("fp8", "fp8_pow2"), sizes=[2], any_size=True)
def the_ends_of_the_range(me: Rank, quant: str) -> None:
    check_ends_of_the_range(me, quant)


@case(sizes=[2], frameworks=WITH_AUTOGRAD)
def scales_that_ask_for_a_gradient_are_constants(me: Rank) -> None:
    rows, weights = me.each([2, 140]), me.each([3, 140])
    data, scales = dense.quantize_fp8(rows[me.rank])
    values = [wide(dense.through("fp8", part)) for part in rows]
    options: dict[str, Any] = {"trans_b": True, "out_dtype": "float32", "group": me.group}
    for op, seen in ((uc.all_gather_matmul, values), (uc.matmul_reduce_scatter, [values[me.rank]])):
        a, b = uc.FP8(me.tensor(data), me.tensor(scales, grad=True)), me.mine(weights, grad=True)
        op(a, b, **options).sum().backward()
        me.assert_close(b.grad, np.tile(np.concatenate(seen).sum(0), (3, 1)))
        me.assert_same(a.scales.grad, np.zeros_like(scales))
    gathered = uc.all_gather(a, group=me.group)
    me.assert_same(gathered.scales, dense.quantize_fp8(np.concatenate(rows))[1])
    assert not gathered.scales.requires_grad
