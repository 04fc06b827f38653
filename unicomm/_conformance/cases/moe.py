"""Dispatch against a sort in one process, and dispatch plus combine against a dense MoE layer."""

from __future__ import annotations

from typing import Any

import numpy as np

import unicomm as uc

from ..._contracts.spec import Tensor
from .. import dense
from ..case import case
from ..moe_layer import check_layer, random_routing
from ..rank import Rank
from ..tensors import FLOATS


@case(layout=("expert", "rank"), max_tokens=[None, 11], quant=[None, "mxfp8"])
def layer(me: Rank, layout: str, max_tokens: int | None, quant: str | None) -> None:
    experts = 3 * me.size
    for tokens in me.spreads([9, 0, 11, 4]):
        for dtype, id_dtype in (("float32", "int64"), ("bfloat16", "int32")):
            x = [me.random([count, 40], dtype) for count in tokens]
            ids, weights = random_routing(me, tokens, 3, experts, id_dtype)
            check_layer(me, x, ids, weights, experts, layout, quant, max_tokens)


@case(layout=("expert", "rank"), sizes=[2])
def other_dtypes_and_strides(me: Rank, layout: str) -> None:
    for dtype, strides in zip(FLOATS, ("offset", "stepped", "transposed", "offset"), strict=True):
        ids, weights = random_routing(me, [5, 6], 2, 4)
        x, weights = [me.random([n, 7], dtype) for n in (5, 6)], [w.astype(dtype) for w in weights]
        check_layer(me, x, ids, weights, 4, layout, strides=strides)


@case(layout=("expert", "rank"), max_tokens=[None, 3], sizes=[2])
def empty_dimensions(me: Rank, layout: str, max_tokens: int | None) -> None:
    for tokens, width, top_k in ((0, 4, 2), (3, 0, 2), (3, 4, 0)):
        ids, weights = random_routing(me, [tokens] * 2, top_k, 2)
        check_layer(me, me.each([tokens, width]), ids, weights, 2, layout, None, max_tokens)
    ids, weights = random_routing(me, [0, 0], 2, 2)
    check_layer(me, me.each([0, 4]), ids, weights, 2, layout, None, max_tokens and 0)


@case(layout=("expert", "rank"), sizes=[2, 4], any_size=True)
def skewed_routing(me: Rank, layout: str) -> None:
    ids = [np.full((3000, 1), 2 * me.size - 1)] * me.size
    check_layer(me, me.each([3000, 200]), ids, me.each([3000, 1]), 2 * me.size, layout)


@case(layout=("expert", "rank"), sizes=[3], any_size=True)
def many_experts_and_slots(me: Rank, layout: str) -> None:
    tokens, experts = me.by_rank([1100, 1, 300])[::-1], 128 * me.size
    ids, weights = random_routing(me, tokens, 9, experts)
    x = [me.random([count, 130], "bfloat16") for count in tokens]
    check_layer(me, x, ids, weights, experts, layout)
    check_layer(me, x, ids, weights, experts, layout, max_tokens=1100)


def scale_by_expert(me: Rank, ids: Any, weights: Any, max_tokens: int | None) -> Tensor:
    """x is 1, and expert e of 4 multiplies by e + 1. Unused rows hold NaN."""
    x = me.tensor(np.ones((len(ids), 1), np.float32))
    ids, weights = me.tensor(ids), me.tensor(np.float32(weights))
    d = uc.moe_dispatch(x, ids, weights, 4, max_tokens=max_tokens, group=me.group)
    local = me.numpy(d.topk_ids)
    y = np.where(local < 0, np.nan, me.numpy(d.x) * (local + 2 * me.rank + 1))
    return uc.moe_combine(me.tensor(np.float32(y)), d.handle, weights=d.topk_weights)


@case(max_tokens=[None, 4], sizes=[2])
def unused_slots_and_a_repeated_expert(me: Rank, max_tokens: int | None) -> None:
    found = scale_by_expert(me, [[0, -1], [-1, -1]], [[0.5, 0.5]] * 2, max_tokens)
    me.assert_same(found, np.array([[0.5], [0]], np.float32))
    me.assert_same(
        scale_by_expert(me, [[2, 2]], [[0.25, 0.75]], max_tokens), np.array([[3]], np.float32)
    )


@case(sizes=[2, 4])
def combine_rounds_once(me: Rank) -> None:
    ids = me.tensor([[0, 1, 2, 3]])
    x, weights = (
        me.tensor(np.ones((1, 1), "bfloat16")),
        me.tensor(np.array([[256, 1, 1, 1]], np.float32)),
    )
    d = uc.moe_dispatch(x, ids, weights, 4, group=me.group)
    me.assert_same(
        uc.moe_combine(d.x, d.handle, weights=d.topk_weights), np.array([[260]], "bfloat16")
    )


@case(sizes=[3], any_size=True)
def handles_are_independent_and_reusable(me: Rank) -> None:
    rounds = []
    for tokens in (me.by_rank([4, 2, 0]), me.by_rank([1, 5, 3])):
        ids, weights = random_routing(me, tokens, 2, 2 * me.size)
        x, given = [me.random([count, 4]) for count in tokens], me.mine(ids)
        d = uc.moe_dispatch(me.mine(x), given, me.mine(weights), 2 * me.size, group=me.group)
        if tokens[me.rank]:
            given[:] = 0  # the handle must not depend on the caller's ids
        rounds.append((d, dense.wide(x[me.rank]) * (ids[me.rank] >= 0).sum(1, keepdims=True)))
    for d, expected in (rounds[1], rounds[0], rounds[1]):
        me.assert_close(uc.moe_combine(d.x, d.handle), expected)
    d, expected = rounds[0]
    narrower = me.tensor(me.numpy(d.x)[:, :3].astype(np.float16))
    me.assert_close(uc.moe_combine(narrower, d.handle), expected[:, :3], "float16")


@case(sizes=[2])
def dispatch_moves_any_dtype(me: Rank) -> None:
    x, (ids, weights) = me.each([5, 3], "int16"), random_routing(me, [5, 5], 2, 2)
    d = uc.moe_dispatch(me.mine(x), me.mine(ids), me.mine(weights), 2, group=me.group)
    me.assert_same(
        d.x, np.concatenate(x)[dense.arrivals(ids, weights, 2, "expert", me.rank).tokens]
    )
