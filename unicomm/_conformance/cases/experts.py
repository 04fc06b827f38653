"""Spare experts against the slots that they must serve, and `moe_mlp` against a dense layer."""

from __future__ import annotations

from typing import Any

import numpy as np

import unicomm as uc

from .. import dense
from ..case import WITH_AUTOGRAD, case
from ..dense import Array, Parts
from ..layers import Layer, check
from ..moe_mlp import mlp, skewed_routing
from ..rank import Rank

TOKENS = [7, 0, 9, 4]


def everyones(me: Rank, values: Array) -> Array:
    """Every rank's integer rows, joined."""
    lengths = uc.all_gather(me.tensor([len(values)]), group=me.group).tolist()
    return me.numpy(uc.all_gather(me.tensor(values), sizes=lengths, group=me.group))


def check_spares(me: Rank, ids: Parts, local: int, spares: int, **options: Any) -> Array:
    """Every slot must be served once, by a rank that has its expert. Returns each rank's rows."""
    (tokens, top_k), first = ids[me.rank].shape, sum(table.size for table in ids[: me.rank])
    slots = first + np.arange(tokens * top_k, dtype=np.float32).reshape(tokens, top_k)
    given = me.tensor(slots[:, :1].astype(np.int64)), me.mine(ids), me.tensor(slots)
    d = uc.moe_dispatch(*given, local * me.size, spare_experts=spares, **options, group=me.group)
    own = me.rank * local + np.arange(local)
    borrowed = me.numpy(uc.moe_borrow(me.tensor(own + 1), d.handle)) - 1
    assert not np.isin(borrowed, own).any()

    numbers, counts = me.numpy(d.topk_ids)[:, 0], me.numpy(d.tokens_per_expert)
    assert numbers.dtype == ids[0].dtype
    rows = dense.row_numbers(counts, options.get("align", 1))
    np.testing.assert_array_equal(np.flatnonzero(numbers >= 0), rows)
    np.testing.assert_array_equal(numbers[rows], np.repeat(np.arange(local + spares), counts))
    np.testing.assert_array_equal(counts[local:] > 0, borrowed >= 0)
    served, every_id = me.numpy(d.topk_weights)[rows, 0].astype(np.int64), np.concatenate(ids, None)
    np.testing.assert_array_equal(every_id[served], np.append(own, borrowed)[numbers[rows]])
    np.testing.assert_array_equal(me.numpy(d.x)[rows, 0], served - served % top_k)
    np.testing.assert_array_equal(np.lexsort([served, numbers[rows]]), np.arange(len(rows)))
    np.testing.assert_array_equal(np.sort(everyones(me, served)), np.flatnonzero(every_id >= 0))

    loads = everyones(me, np.array([len(rows)]))
    assert loads.max() <= np.bincount(every_id[every_id >= 0] // local, minlength=1).max()
    if spares >= local:
        assert loads.max() == -(-loads.sum() // me.size)
    if (limit := options.get("max_tokens")) and "align" not in options:
        assert len(numbers) == limit * top_k * (1 if spares >= local else me.size)
    return loads


@case(spares=[1, 3], max_tokens=[None, 9])
def every_slot_is_served_once(me: Rank, spares: int, max_tokens: int | None) -> None:
    for tokens in me.spreads(TOKENS):
        for dtype in ("int64", "int32"):
            ids, _ = skewed_routing(me, tokens, 3, 3 * me.size)
            check_spares(
                me, [table.astype(dtype) for table in ids], 3, spares, max_tokens=max_tokens
            )
    check_spares(me, ids, 3, spares, max_tokens=max_tokens, align=4)


@case(max_tokens=[None, 6], sizes=[3], any_size=True)
def one_spare_shares_out_a_single_busy_expert(me: Rank, max_tokens: int | None) -> None:
    ids = [np.full((6, 2), 3)] * me.size
    loads = check_spares(me, ids, 4, 1, max_tokens=max_tokens)
    assert loads.tolist() == [12] * me.size
    unused = [np.full((count, 2), -1) for count in me.by_rank([0, 2])]
    assert not check_spares(me, unused, 4, 1, max_tokens=max_tokens).any()


@case(spares=[1, 2], max_tokens=[None, 9], sizes=[3], any_size=True)
def spares_keep_the_bits_of_a_combine(me: Rank, spares: int, max_tokens: int | None) -> None:
    tokens, experts = me.by_rank([9, 8, 9]), 2 * me.size
    ids, weights = skewed_routing(me, tokens, 6, experts, evenness=1)
    x, bias = ([me.random([count, 24]) for count in tokens] for _ in range(2))
    found = []
    for count in (0, spares):
        options: dict[str, Any] = {"max_tokens": max_tokens, "spare_experts": count}
        d = uc.moe_dispatch(
            me.mine(x), me.mine(ids), me.mine(weights), experts, **options, group=me.exact
        )
        found.append(uc.moe_combine(d.x, d.handle, weights=d.topk_weights, bias=me.mine(bias)))
    me.assert_same(found[1], me.numpy(found[0]))


@case(max_tokens=[None, 9], sizes=[3], any_size=True, frameworks=WITH_AUTOGRAD)
def gradients_through_borrowed_weights(me: Rank, max_tokens: int | None) -> None:
    """Expert e scales each column by its own factor."""
    tokens, experts = me.by_rank(TOKENS), 2 * me.size
    ids, weights = skewed_routing(me, tokens, 3, experts)

    def distributed(x: Any, weights: Any, factors: Any) -> Any:
        options: dict[str, Any] = {"max_tokens": max_tokens, "spare_experts": 2}
        d = uc.moe_dispatch(x, me.mine(ids), weights, experts, **options, group=me.group)
        # As independent branches, torch and Paddle would order the two backward passes differently.
        lent = factors + 0 * d.topk_weights.sum()
        _, borrowed = uc.moe_borrow((me.tensor([1, 2]), lent), d.handle)
        rows = d.x.shape[0]
        picks = me.tensor(np.float32(me.numpy(d.topk_ids) == np.arange(4)).reshape(rows, 4))
        y = d.x * (picks[:, :2] @ factors + picks[:, 2:] @ borrowed)
        return uc.moe_combine(y, d.handle, weights=d.topk_weights)

    def model(r: int, x: Parts, weights: Parts, factors: Parts) -> Any:
        gates = weights[r] * (ids[r] >= 0)
        return x[r] * np.einsum("tk,tkh->th", gates, np.concatenate(factors)[ids[r]])

    x = [me.random([count, 3]) for count in tokens]
    check(me, Layer([x, weights, me.each([2, 3])], distributed, model))


def check_result(me: Rank, layer: Layer, dtype: str, strides: str = "dense") -> None:
    found = layer.distributed(*(me.mine(parts, strides) for parts in layer.operands))
    wide = ([*map(dense.wide, parts)] for parts in layer.operands)
    me.assert_close(found, layer.model(me.rank, *wide), dtype)


@case(spares=[0, 1, 2], max_tokens=[None, 9])
def layer(me: Rank, spares: int, max_tokens: int | None) -> None:
    options: dict[str, Any] = {"spare_experts": spares, "max_tokens": max_tokens}
    for tokens in me.spreads(TOKENS):
        routing = skewed_routing(me, tokens, 3, 2 * me.size)
        check_result(me, mlp(me, "float32", routing, inner=21, **options), "float32", me.layout)
        check_result(me, mlp(me, "bfloat16", routing, width=24, inner=40, **options), "bfloat16")


@case(max_tokens=[None, 100], sizes=[3], any_size=True)
def nearly_even_routing(me: Rank, max_tokens: int | None) -> None:
    """Rank 0 has one row more than the mean, which is also all that a rank can send."""
    ids = [np.full((100, 1), rank) for rank in range(me.size)]
    ids[-1][0] = 0
    options: dict[str, Any] = {"local": 1, "spare_experts": 1, "max_tokens": max_tokens}
    check_result(me, mlp(me, "float32", (ids, me.each([100, 1])), **options), "float32")


@case(activation=["silu", "gelu", "gelu_tanh"], sizes=[2])
def activations_and_dtypes(me: Rank, activation: str) -> None:
    routing = skewed_routing(me, [5, 6], 2, 4)
    for dtype in ("float16", "float32", "float64"):
        check_result(me, mlp(me, dtype, routing, inner=19, activation=activation), dtype)


@case(spares=[0, 1], max_tokens=[None, 9], sizes=[3], any_size=True, frameworks=WITH_AUTOGRAD)
def layer_gradients(me: Rank, spares: int, max_tokens: int | None) -> None:
    options: dict[str, Any] = {"spare_experts": spares, "max_tokens": max_tokens}
    routing = skewed_routing(me, me.by_rank(TOKENS), 3, 2 * me.size)
    check(me, mlp(me, "float32", routing, **options), layout=me.layout)
    check(me, mlp(me, "bfloat16", routing, width=8, inner=8, **options), "bfloat16")


@case(activation=["gelu", "gelu_tanh"], sizes=[2], frameworks=WITH_AUTOGRAD)
def gradients_of_activations(me: Rank, activation: str) -> None:
    routing = skewed_routing(me, [3, 2], 2, 2, evenness=3)
    check(me, mlp(me, "float32", routing, local=1, activation=activation), plain_sum=True)


@case(spares=[0, 1], sizes=[2], frameworks=WITH_AUTOGRAD)
def ranks_freeze_different_operands(me: Rank, spares: int) -> None:
    routing = [np.array([[0, 0], [1, -1]]), np.array([[0, 3]])], [me.random([n, 2]) for n in (2, 1)]
    for frozen in (([2, 3], [0]), ([0, 1, 3], [2])):
        check(me, mlp(me, "float32", routing, spare_experts=spares), frozen=frozen[me.rank])


@case(spares=[0, 2], max_tokens=[None, 3], sizes=[2], frameworks=WITH_AUTOGRAD)
def layers_of_nothing(me: Rank, spares: int, max_tokens: int | None) -> None:
    options: dict[str, Any] = {"spare_experts": spares, "max_tokens": max_tokens}
    for tokens, top_k, width, inner in ((0, 2, 8, 8), (3, 0, 8, 8), (3, 2, 0, 8), (3, 2, 8, 0)):
        routing = skewed_routing(me, [tokens] * 2, top_k, 4)
        layer = mlp(me, "bfloat16", routing, width=width, inner=inner, **options)
        leaves = [me.mine(parts, grad=True) for parts in layer.operands]
        y, zeros = layer.distributed(*leaves), np.zeros((tokens, width), "bfloat16")
        me.assert_same(y, zeros)
        y.backward(me.tensor(zeros + 1))
        for leaf, parts in zip(leaves, layer.operands, strict=True):
            me.assert_close(leaf.grad, np.zeros(parts[me.rank].shape), parts[0].dtype.name)
