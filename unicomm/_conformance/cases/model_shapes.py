"""The fused ops at the smallest sizes that vendors' kernels take, which other cases stay below."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import unicomm as uc

from ..._contracts.spec import Tensor
from .. import dense
from ..case import WITH_AUTOGRAD, case
from ..dense import Parts
from ..layers import Layer, check
from ..moe_layer import check_layer
from ..rank import Rank
from .matmul import check_transposed, products

K, HIDDEN = 256, 1024


def distinct_routing(me: Rank, tokens: Sequence[int], top_k: int, experts: int) -> list[Parts]:
    """Each rank's ids and weights, as a top-k gives them: no slot unused and no repeat."""
    ids = [me.rng.random((count, experts)).argsort(1)[:, :top_k] for count in tokens]
    return [ids, [me.random(table.shape) for table in ids]]


@case(dtype=["bfloat16", "float16"], sizes=[2], any_size=True)
def matmuls(me: Rank, dtype: str) -> None:
    a, b, bias = me.each([me.size, 2, 3, K], dtype), me.each([K, 16], dtype), 50 * me.random([16])
    for op, expected in products(me, a, b, bias):
        found = op(me.mine(a, me.layout), me.mine(b), bias=me.tensor(bias), group=me.group)
        me.assert_close(found, expected, dtype)


@case(layout=["dense", "transposed", "stepped"], sizes=[2], any_size=True)
def transposed_matmuls(me: Rank, layout: str) -> None:
    a, b = me.each([2 * me.size, K], "bfloat16"), me.each([K, 16], "bfloat16")
    check_transposed(me, a, b, None, layout)


@case(dtype=["bfloat16", "float32"], sizes=[2], any_size=True)
def mxfp8_matmuls(me: Rank, dtype: str) -> None:
    # Each block has its own magnitude, so a misplaced scale shows.
    a, b = (
        [x * np.exp2(me.rng.integers(-3, 3, (*x.shape[:-1], K // 32))).repeat(32, -1) for x in xs]
        for xs in (me.each([me.size, 3, K]), me.each([16, K]))
    )
    operands = [me.quantized(x[me.rank]) for x in (a, b)]
    options: Any = {"trans_b": True, "out_dtype": dtype, "group": me.group}
    values = [*map(dense.through_mxfp8, a)], [dense.through_mxfp8(x).T for x in b]
    for op, expected in products(me, *values):
        me.assert_close(op(*operands, **options), expected, dtype)
    _, gathered = uc.all_gather_matmul(*operands, return_gathered=True, **options)
    for found, part in zip(gathered, dense.quantize(np.concatenate(a)), strict=True):
        me.assert_same(found, part)


@case(scatter=[False, True], frameworks=WITH_AUTOGRAD, sizes=[2], any_size=True)
def matmul_gradients(me: Rank, scatter: bool) -> None:
    operands = [me.each(shape, "bfloat16") for shape in ([me.size, 2, K], [K, K], [K])]
    inputs = [me.mine(parts, grad=True) for parts in operands]
    op: Any = uc.matmul_reduce_scatter if scatter else uc.all_gather_matmul
    y = op(*inputs[:2], bias=inputs[2], group=me.group)
    grads = me.each(y.shape, "bfloat16")
    y.backward(me.mine(grads))

    r, (a, b, _, g) = me.rank, ([*map(dense.wide, parts)] for parts in (*operands, grads))
    if scatter:
        left, right = a[r], np.concatenate(g)
        grad_a = right @ b[r].T
    else:
        left, right = np.concatenate(a), g[r]
        grad_a = sum(dense.cut(g[p], me.size)[r] @ b[p].T for p in range(me.size))
    grad_b = left.reshape(-1, K).T @ right.reshape(-1, K)
    for x, expected in zip(inputs, (grad_a, grad_b, g[r].sum((0, 1))), strict=True):
        me.assert_close(x.grad, expected, "bfloat16")


@case(dtype=["bfloat16", "float16"], sizes=[2], any_size=True)
def moe(me: Rank, dtype: str) -> None:
    tokens = me.by_rank([9, 1, 11, 4])
    x = [me.random([count, HIDDEN], dtype) for count in tokens]
    ids, weights = distinct_routing(me, tokens, 3, 4 * me.size)
    check_layer(me, x, ids, weights, 4 * me.size, "expert")


@case(frameworks=WITH_AUTOGRAD, sizes=[2], any_size=True)
def moe_gradients(me: Rank) -> None:
    tokens, experts = me.by_rank([2, 1]), 2 * me.size
    ids, weights = distinct_routing(me, tokens, 2, experts)

    def distributed(x: Tensor, weights: Tensor) -> Tensor:
        d = uc.moe_dispatch(x, me.mine(ids), weights, experts, group=me.group)
        factors = me.tensor((me.numpy(d.topk_ids) + 2 * me.rank + 1).astype(np.float32))
        y = me.kit.cast(me.kit.cast(d.x, "float32") * factors, "bfloat16")
        return uc.moe_combine(y, d.handle, weights=d.topk_weights)

    def model(r: int, x: Parts, weights: Parts) -> Any:
        return x[r] * (weights[r] * (ids[r] + 1)).sum(1, keepdims=True)

    x = [me.random([count, HIDDEN], "bfloat16") for count in tokens]
    # Gates of both signs could cancel in a rank's only token, and leave just their roundings.
    check(me, Layer([x, [*map(np.abs, weights)]], distributed, model), "bfloat16")
