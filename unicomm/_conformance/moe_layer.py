"""One whole MoE layer, checked at each stage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import unicomm as uc

from . import dense
from .dense import Array, Parts
from .rank import Rank


def random_routing(
    me: Rank, tokens: Sequence[int], top_k: int, experts: int, dtype: str = "int64"
) -> tuple[Parts, Parts]:
    """Each rank's ids and weights. Ids may repeat in a row, and about a fifth are unused."""
    ids = [me.rng.integers(0, experts, (count, top_k)).astype(dtype) for count in tokens]
    for table in ids:
        table[me.rng.random(table.shape) < 0.2] = -1
    return ids, [me.random(table.shape) for table in ids]


def routing_without_repeats(
    me: Rank, tokens: Sequence[int], top_k: int, experts: int
) -> tuple[Parts, Parts]:
    """Like `random_routing`, for the "padded" layout too."""
    ids, weights = random_routing(me, tokens, top_k, experts)
    for table in ids:
        table[np.tril(table[:, :, None] == table[:, None], -1).any(2)] = -1
    return ids, weights


class Placed:
    """Where a dispatch with the given options must put this rank's rows."""

    def __init__(self, me: Rank, ids: Parts, weights: Parts, experts: int, **options: Any) -> None:
        layout, align = options.get("layout", "expert"), options.get("align", 1)
        limit, local, top_k = options.get("max_tokens"), experts // me.size, ids[0].shape[1]
        self._me, self._zero_fill = me, options.get("zero_fill", True)
        found = self.arrivals = dense.arrivals(ids, weights, experts, layout, me.rank)
        self.dims: tuple[int, ...]
        if layout == "rank":
            self._rows = np.arange(len(found.tokens))
            self.dims = (len(found.tokens) if limit is None else me.size * limit,)
        elif layout == "padded":
            self.dims = local, me.size * options["max_tokens"]
            self._rows = dense.row_numbers(found.counts, capacity=self.dims[1])
        else:
            self._rows = dense.row_numbers(found.counts, align)
            most = (me.size * (limit or 0) * top_k + (align - 1) * local) // align
            needed = int(np.ceil(found.counts / align).sum())
            self.dims = (align * (needed if limit is None else most),)

    def rows(self, values: Array, unused: float = 0) -> Array:
        """A value for each arrival, in its row."""
        rows = np.full((math.prod(self.dims), *values.shape[1:]), unused, values.dtype)
        rows[self._rows] = values
        return rows.reshape(*self.dims, *values.shape[1:])

    def tokens(self, x: Parts, unused: float = 0) -> Array:
        return self.rows(np.concatenate(x)[self.arrivals.tokens], unused)

    def assert_routing(self, d: uc.Dispatched) -> None:
        self._me.assert_same(d.tokens_per_expert, self.arrivals.counts)
        self._me.assert_same(d.topk_ids, self.rows(self.arrivals.ids, -1))
        self._me.assert_same(d.topk_weights, self.rows(self.arrivals.weights))

    def assert_tokens(self, rows: Any, x: Parts) -> None:
        if not self._zero_fill:
            found = self._me.numpy(rows).copy()
            found[~self.rows(np.ones(len(self._rows), bool))] = 0
            rows = self._me.tensor(found)
        self._me.assert_same(rows, self.tokens(x))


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
