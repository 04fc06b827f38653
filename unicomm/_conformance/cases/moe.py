"""Dispatch against a sort in one process, and dispatch plus combine against a dense MoE layer."""

from __future__ import annotations

from typing import Any

import numpy as np

import unicomm as uc

from ..._contracts.spec import Tensor
from .. import dense
from ..case import WITH_AUTOGRAD, case
from ..moe_layer import Placed, check_layer, random_routing, routing_without_repeats
from ..rank import Rank
from ..tensors import FLOATS

#: Options of a dispatch of up to 5 tokens.
PLACEMENTS: dict[str, dict[str, Any]] = {
    "aligned": {"align": 4},
    "aligned_and_fixed": {"align": 3, "max_tokens": 5},
    "padded": {"layout": "padded", "max_tokens": 5},
    "unfilled": {"layout": "padded", "max_tokens": 6, "zero_fill": False},
    "rank": {"layout": "rank", "max_tokens": 5, "zero_fill": False},
}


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


def ranks_of_each_token(me: Rank, ids: dense.Array, experts: int) -> dense.Array:
    """`[T, 1]`: how many ranks have one of its experts."""
    owners = ids // (experts // me.size)
    return np.asarray(sum((owners == rank).any(1, keepdims=True) for rank in range(me.size)))


@case(placement=tuple(PLACEMENTS), sizes=[3], any_size=True)
def payloads_bias_and_out(me: Rank, placement: str) -> None:
    options, tokens, experts = PLACEMENTS[placement], me.by_rank([5, 0, 3]), 2 * me.size
    ids, weights = routing_without_repeats(me, tokens, 3, experts)
    placed = Placed(me, ids, weights, experts, **options)
    kinds = ((6,), "bfloat16"), ((), "int64"), ((2, 3), "uint8")
    x = [[me.random([count, *each], dtype) for count in tokens] for each, dtype in kinds]
    routing = me.mine(ids), me.mine(weights), experts
    d = uc.moe_dispatch(tuple(map(me.mine, x)), *routing, **options, group=me.group)
    placed.assert_routing(d)
    assert type(d.x) is tuple
    for rows, parts in zip(d.x, x, strict=True):
        placed.assert_tokens(rows, parts)

    other = [me.random([count, 4]) for count in tokens]
    placed.assert_tokens(uc.moe_redispatch(me.mine(other), d.handle), other)
    (rows,) = uc.moe_redispatch((me.mine(x[1]),), d.handle, group=me.group)
    placed.assert_tokens(rows, x[1])

    by_rank = options.get("layout") == "rank"
    bias = [me.random([count, 4], "float16") for count in tokens][me.rank]
    gates = np.where(ids[me.rank] >= 0, weights[me.rank], 0).sum(1, keepdims=True)
    if by_rank:
        gates = ranks_of_each_token(me, ids[me.rank], experts)
    y, given = me.tensor(placed.tokens(other, np.nan)), None if by_rank else d.topk_weights
    for strides in ("dense", "dense", "stepped"):  # only a repeated call writes to `out` itself
        out = me.tensor(np.zeros(bias.shape, np.float32), strides)
        assert uc.moe_combine(y, d.handle, weights=given, bias=me.tensor(bias), out=out) is out
        me.assert_close(out, dense.wide(other[me.rank]) * gates + bias, scale=16)


@case(sizes=[2], any_size=True)
def quantised_tokens(me: Rank) -> None:
    tokens, experts = me.by_rank([4, 2]), 2 * me.size
    ids, weights = routing_without_repeats(me, tokens, 2, experts)
    x = [me.random([count, 160], "bfloat16") for count in tokens]
    routing = me.mine(ids), me.mine(weights), experts
    quants = "fp8", "mxfp8_ceil", "fp8_pow2", "mxfp8"
    for quant, options in zip(quants, PLACEMENTS.values(), strict=False):
        placed, q = Placed(me, ids, weights, experts, **options), me.quantized(x[me.rank], quant)
        expected = [*zip(*(dense.quantize_as(quant, part) for part in x), strict=True)]
        d = uc.moe_dispatch(me.mine(x), *routing, quant=quant, **options, group=me.group)
        sent = uc.moe_dispatch(q, *routing, **options, group=me.group)
        for pair in (d.x, sent.x, uc.moe_redispatch(q, d.handle)):
            assert type(pair) is type(q)
            for rows, parts in zip(pair, expected, strict=True):
                placed.assert_tokens(rows, [*parts])
    ones = me.tensor(np.ones((*placed.dims, 1), np.float32))
    counts = (ids[me.rank] >= 0).sum(1, keepdims=True)
    me.assert_same(uc.moe_combine(ones, d.handle), counts.astype(np.float32))


@case(sizes=[2], any_size=True)
def padded_and_aligned_layouts_of_nothing(me: Rank) -> None:
    for tokens, width, top_k in ((0, 4, 2), (3, 0, 2), (3, 4, 0)):
        ids, weights = routing_without_repeats(me, [tokens] * me.size, top_k, 2 * me.size)
        x, bias = me.each([tokens, width]), me.random([tokens, width])
        limits: list[dict[str, Any]] = [{"layout": "padded", "max_tokens": tokens}, {"align": 2}]
        for options in (*limits, {"align": 2, "max_tokens": tokens}):
            routing = me.mine(ids), me.mine(weights), 2 * me.size
            d = uc.moe_dispatch(me.mine(x), *routing, **options, group=me.group)
            placed = Placed(me, ids, weights, 2 * me.size, **options)
            placed.assert_routing(d)
            placed.assert_tokens(d.x, x)
            me.assert_same(uc.moe_combine(d.x, d.handle, bias=me.tensor(bias)), bias)


@case(sizes=[2], any_size=True)
def bias_is_added_before_the_rounding(me: Rank) -> None:
    """256 + 1 rounds to 256 in bfloat16, with or without a second 1 added afterwards."""
    x, ids = me.tensor(np.ones((1, 2), "bfloat16")), me.tensor([[0, me.size - 1, -1]])
    weights = me.tensor(np.array([[256, 1, 0]], np.float32))
    d = uc.moe_dispatch(x, ids, weights, me.size, max_tokens=1, group=me.group)
    for dtype in ("bfloat16", "float32"):
        bias = me.tensor(np.array([[1, 2.5]], dtype))
        found = uc.moe_combine(d.x, d.handle, weights=d.topk_weights, bias=bias)
        me.assert_same(found, np.array([[258, 260]], "bfloat16"))


def presummed(ids: dense.Array, terms: dense.Array, local: int, dtype: str) -> dense.Array:
    """float32 sums of `[T, K, H]` terms: by expert within each rank, rounded, and then by rank."""
    total = np.zeros((len(ids), terms.shape[2]), np.float32)
    for token, row in enumerate(ids):
        for rank in np.unique(row[row >= 0] // local):
            slots = [slot for slot in np.argsort(row, kind="stable") if row[slot] // local == rank]
            total[token] += sum(terms[token, slots], np.float32(0)).astype(dtype).astype(np.float32)
    return total


@case(
    placement=["plain", *[name for name in PLACEMENTS if name != "rank"]], sizes=[3], any_size=True
)
def presum_rounds_on_each_rank(me: Rank, placement: str) -> None:
    options, tokens, experts = PLACEMENTS.get(placement, {}), me.by_rank([5, 0, 4]), 4 * me.size
    route = routing_without_repeats if "layout" in options else random_routing
    ids, weights = route(me, tokens, 7, experts)
    x, bias = ([me.random([count, 40], "bfloat16") for count in tokens] for _ in range(2))
    terms = x[me.rank].astype(np.float32)[:, None] * weights[me.rank][..., None]
    given = me.mine(x), me.mine(ids), me.mine(weights), experts
    d = uc.moe_dispatch(*given, **options, presum=True, group=me.group)
    found = uc.moe_combine(d.x, d.handle, weights=d.topk_weights, bias=me.mine(bias))
    total = presummed(ids[me.rank], terms, 4, "bfloat16") + np.float32(bias[me.rank])
    me.assert_same(found, total.astype("bfloat16"))

    d = uc.moe_dispatch(*given, **options, presum=True, group=me.exact)
    found = uc.moe_combine(d.x, d.handle, weights=d.topk_weights)
    me.assert_same(found, presummed(ids[me.rank], terms, experts, "bfloat16").astype("bfloat16"))


@case(sizes=[2], frameworks=WITH_AUTOGRAD)
def presum_rounds_the_gradient_of_a_dispatch(me: Rank) -> None:
    """In bfloat16, 256 + 1 is 256."""
    ids, weights = me.tensor([[0, 1, 2]]), me.tensor(np.array([[256, 1, 1]], np.float32))
    for presum, expected in ((False, 258), (True, 256)):
        x = me.tensor(np.ones((1, 1), "bfloat16"), grad=True)
        d = uc.moe_dispatch(x, ids, weights, 4, presum=presum, group=me.group)
        uc.moe_combine(d.x, d.handle, weights=d.topk_weights).backward(x.detach())
        me.assert_same(x.grad, np.array([[expected]], "bfloat16"))
