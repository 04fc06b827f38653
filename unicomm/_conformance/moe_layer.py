"""One whole MoE layer, checked at each stage."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import unicomm as uc

from . import dense
from .dense import Parts
from .rank import Rank


def random_routing(
    me: Rank, tokens: Sequence[int], top_k: int, experts: int, dtype: str = "int64"
) -> tuple[Parts, Parts]:
    """Each rank's ids and weights. Ids may repeat in a row, and about a fifth are unused."""
    ids = [me.rng.integers(0, experts, (count, top_k)).astype(dtype) for count in tokens]
    for table in ids:
        table[me.rng.random(table.shape) < 0.2] = -1
    return ids, [me.random(table.shape) for table in ids]


def check_layer(
    me: Rank,
    x: Parts,
    ids: Parts,
    weights: Parts,
    experts: int,
    layout: str,
    quant: str | None = None,
    max_tokens: int | None = None,
    strides: str = "dense",
) -> None:
    inputs = [me.mine(arrays, strides) for arrays in (x, ids, weights)]
    d = uc.moe_dispatch(
        inputs[0], inputs[1], inputs[2], experts, layout, quant, max_tokens, group=me.group
    )
    for tensor, arrays in zip(inputs, (x, ids, weights), strict=True):
        me.assert_same(tensor, arrays[me.rank])

    expected = dense.arrivals(ids, weights, experts, layout, me.rank)
    used, top_k, dtype = len(expected.tokens), ids[0].shape[1], x[0].dtype.name
    rows = (
        used if max_tokens is None else me.size * max_tokens * (top_k if layout == "expert" else 1)
    )
    padding = (0, rows - used), (0, 0)
    me.assert_same(d.tokens_per_expert, expected.counts)
    me.assert_same(d.topk_ids, np.pad(expected.ids, padding, constant_values=-1))
    me.assert_same(d.topk_weights, np.pad(expected.weights, padding))
    arrived, tokens = np.concatenate(x)[expected.tokens], x[me.rank]
    pairs = zip(d.x, dense.quantize(arrived), strict=True) if quant else [(d.x, arrived)]
    for tensor, values in pairs:
        found = me.numpy(tensor)
        assert found.shape == (rows, values.shape[1]), found.shape
        me.assert_same(me.tensor(found[:used]), values)
    if quant:
        assert type(d.x) is uc.MXFP8
        arrived, tokens = dense.through_mxfp8(arrived), dense.through_mxfp8(tokens)

    # Each expert scales each column by its own factor. The last entry serves id -1.
    factors = np.pad(me.random([experts, x[0].shape[1]], "float64"), ((0, 1), (0, 0)))
    chosen = factors[np.where(expected.ids < 0, -1, expected.ids + me.rank * experts // me.size)]
    if layout == "rank":
        chosen = chosen * expected.weights[..., None]
    y = np.pad(dense.wide(arrived) * chosen.sum(1), padding, constant_values=np.nan).astype(dtype)
    given = d.topk_weights if layout == "expert" else None
    found = uc.moe_combine(me.tensor(y, strides), d.handle, weights=given)
    gates = weights[me.rank].astype(np.float32)[..., None]
    terms = dense.wide(tokens)[:, None] * factors[ids[me.rank]] * gates
    me.assert_close(found, terms.sum(1), dtype, scale=np.abs(terms).sum(1).max(initial=0))
