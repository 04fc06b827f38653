"""The fused matmuls against a float64 product."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

import unicomm as uc

from .. import dense
from ..case import case
from ..dense import Array, Parts, wide
from ..quantized import matmul_operand
from ..rank import Rank
from ..tensors import FLOATS


def products(me: Rank, a: Parts, b: Parts, bias: Array | int = 0) -> Iterable[tuple[Any, Array]]:
    """This rank's results of the two ops, for every rank's `a` and `b`."""
    gathered = wide(np.concatenate(a)) @ wide(b[me.rank])
    total: Any = sum(wide(left) @ wide(right) for left, right in zip(a, b, strict=True))
    return {
        uc.all_gather_matmul: gathered + wide(bias),
        uc.matmul_reduce_scatter: dense.cut(total, me.size)[me.rank] + wide(bias),
    }.items()


@case(dtype=FLOATS)
def against_the_product(me: Rank, dtype: str) -> None:
    for shape, biased in (([2 * me.size, 19], False), ([me.size, 3, 19], True)):
        a, b = me.each(shape, dtype), me.each([19, 7], dtype)
        bias = me.each([7], dtype)[me.rank]
        operands, given = (me.mine(a), me.mine(b)), me.tensor(bias) if biased else None
        for op, expected in products(me, a, b, bias if biased else 0):
            me.assert_close(op(*operands, bias=given, group=me.group), expected, dtype)
        me.assert_same(operands[0], a[me.rank])
        me.assert_same(operands[1], b[me.rank])


@case()
def products_of_many_slots(me: Rank) -> None:
    a, b = me.each([me.size * 130, 520]), me.each([520, 515])
    for op, expected in products(me, a, b):
        me.assert_close(op(me.mine(a), me.mine(b), group=me.group), expected)


def check_transposed(me: Rank, a: Parts, b: Parts, bias: Array | None, layout: str) -> None:
    for trans_a, trans_b in itertools.product((False, True), repeat=2):
        left = me.tensor(a[me.rank].T if trans_a else a[me.rank], layout)
        right = me.tensor(b[me.rank].T if trans_b else b[me.rank], layout)
        given = None if bias is None else me.tensor(bias, layout)
        for op, expected in products(me, a, b, 0 if bias is None else bias):
            found = op(left, right, bias=given, trans_a=trans_a, trans_b=trans_b, group=me.group)
            me.assert_close(found, expected, a[0].dtype.name)


@case(layout=["dense", "transposed", "stepped", "offset"], sizes=[3], any_size=True)
def transposed_and_strided_operands(me: Rank, layout: str) -> None:
    check_transposed(me, me.each([2 * me.size, 5]), me.each([5, 4]), me.random([4]), layout)


@case(
    {
        "plain": (None, None, [3, 2], [3, 2]),
        "3-D a": (None, None, [3, 2], [6]),
        "quantised a": ("fp8", None, [6], [3, 2]),
        "quantised b": (None, "mxfp8", [6], [6]),
        "quantised": ("mxfp8", "fp8", [3, 2], [3, 2]),
        "no tokens": ("fp8", "fp8", [0, 2], [0, 2]),
    },
    sizes=[3],
    any_size=True,
)
def weight_gradient(
    me: Rank, quant_a: str | None, quant_b: str | None, tokens_a: list[int], tokens_b: list[int]
) -> None:
    """A rank's share of `a`'s columns ends inside a block."""

    def operand(quant: str | None, tokens: list[int], width: int) -> tuple[Any, Parts]:
        given, values = matmul_operand(me, quant, me.each([*tokens, width]), me.layout)
        return given, [part.reshape(-1, width) for part in values]

    (a, lefts), (b, rights) = (
        operand(quant_a, tokens_a, 70 * me.size),
        operand(quant_b, tokens_b, 5),
    )
    bias = me.random([5])
    for op, expected in products(me, [left.T for left in lefts], rights, bias):
        found = op(a, b, bias=me.tensor(bias), trans_a=True, out_dtype="float32", group=me.group)
        me.assert_close(found, expected)


@case(sizes=[2])
def a_may_be_strided_in_three_dims(me: Rank) -> None:
    a, b = me.each([4, 3, 5], "bfloat16"), me.each([5, 4], "bfloat16")
    for op, expected in products(me, a, b):
        found = op(me.mine(a, "transposed"), me.mine(b, "stepped"), group=me.group)
        me.assert_close(found, expected, "bfloat16")


@case(
    [
        ("bfloat16", "float32"),
        ("float32", "bfloat16"),
        ("float16", "bfloat16"),
        ("float32", "float64"),
    ],
    sizes=[2],
)
def out_dtype(me: Rank, dtype: str, result: str) -> None:
    a, b, bias = me.each([4, 33], dtype), me.each([33, 5], dtype), me.random([5])
    for op, expected in products(me, a, b, bias):
        for given in (result, me.kit.dtype(result)):
            found = op(
                me.mine(a), me.mine(b), bias=me.tensor(bias), out_dtype=given, group=me.group
            )
            me.assert_close(found, expected, result)


@case()
def return_gathered(me: Rank) -> None:
    a, b = me.each([2, 3, 8], "bfloat16"), me.each([8, 5], "bfloat16")
    y, gathered = uc.all_gather_matmul(me.mine(a), me.mine(b), return_gathered=True, group=me.group)
    me.assert_same(gathered, np.concatenate(a))
    me.assert_close(y, wide(np.concatenate(a)) @ wide(b[me.rank]), "bfloat16")


@case([(None, None), ("mxfp8", None), (None, "fp8"), ("fp8", "fp8")], sizes=[3], any_size=True)
def several_weights(me: Rank, quant_a: str | None, quant_b: str | None) -> None:
    a, values = matmul_operand(me, quant_a, me.each([2, 3, 160]))
    widths = [[5] * me.size, dense.uneven(me.size), [1] * me.size]
    weights = [matmul_operand(me, quant_b, [me.random([n, 160]) for n in ns]) for ns in widths]
    bias = me.random([1])
    products, gathered = uc.all_gather_matmul(
        a,
        [given for given, _ in weights],
        bias=(None, None, me.tensor(bias)),
        trans_b=True,
        out_dtype="float32",
        return_gathered=True,
        group=me.group,
    )
    assert type(products) is tuple
    assert type(gathered) is type(a)
    whole = np.concatenate(values)
    for found, (_, b), added in zip(products, weights, (0, 0, bias), strict=True):
        me.assert_close(found, whole @ b[me.rank].T + added)
    if not quant_a:
        me.assert_close(gathered, whole)


@case(sizes=[2])
def several_weights_of_many_slots(me: Rank) -> None:
    a, weights = me.each([260, 520]), [me.each([520, n]) for n in (515, 130)]
    products = uc.all_gather_matmul(me.mine(a), tuple(map(me.mine, weights)), group=me.group)
    for found, b in zip(products, weights, strict=True):
        me.assert_close(found, wide(np.concatenate(a)) @ wide(b[me.rank]))


@case([(0, 3, 2), (2, 0, 3), (2, 3, 0)], sizes=[2])
def empty_operands(me: Rank, rows: int, inner: int, columns: int) -> None:
    for dtype, leading in (("float32", [rows]), ("bfloat16", [rows, 2])):
        a, b = me.each([*leading, inner], dtype), me.each([inner, columns], dtype)
        bias = me.random([columns], dtype)
        for op, expected in products(me, a, b, bias):
            found = op(me.mine(a), me.mine(b), bias=me.tensor(bias), group=me.group)
            me.assert_close(found, expected, dtype)
        for op, expected in products(me, a, b):
            me.assert_close(op(me.mine(a), me.mine(b), group=me.group), expected, dtype)


@case(sizes=[3], any_size=True)
def the_local_dimension_may_differ_between_ranks(me: Rank) -> None:
    a, b = me.each([3, 4]), [me.random([4, n]) for n in dense.uneven(me.size)]
    found = uc.all_gather_matmul(me.mine(a), me.mine(b), group=me.group)
    me.assert_close(found, wide(np.concatenate(a)) @ b[me.rank])
    a, b = (
        [me.random([me.size, k]) for k in dense.uneven(me.size)],
        [me.random([k, 2]) for k in dense.uneven(me.size)],
    )
    total: Any = sum(wide(left) @ right for left, right in zip(a, b, strict=True))
    found = uc.matmul_reduce_scatter(me.mine(a), me.mine(b), group=me.group)
    me.assert_close(found, total[me.rank, None])


@case(sizes=[2])
def bias_counts_once(me: Rank) -> None:
    a, b, bias = (me.tensor(np.array(v, np.float32)) for v in ([[1], [1]], [[me.rank + 1]], [10]))
    me.assert_same(
        uc.matmul_reduce_scatter(a, b, bias=bias, group=me.group), np.array([[13]], np.float32)
    )
