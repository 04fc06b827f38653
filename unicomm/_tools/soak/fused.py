"""Trials of the fused ops and of MoE."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

import unicomm as uc

from ..._conformance import dense
from ..._conformance.dense import Array
from .trial import FLOATS, MOVABLE, NARROW_FLOATS, DType, Trial

_FLOAT32 = np.dtype(np.float32)
_DRAW = np.dtype(np.uint16)


@functools.cache
def _tolerance(dtype: DType) -> float:
    return max(2 * float(ml_dtypes.finfo(dtype).eps), 2e-5)


class _Matmul:
    """Its operands are small whole numbers, so that the product is exact in any GEMM."""

    def __init__(self, t: Trial, slices: int) -> None:
        self.dtype = t.form.choice(FLOATS)
        # bfloat16 counts exactly up to 256, and a term is at most 4.
        inner = t.form.randint(1, max(1, 60 // t.size))
        columns = t.form.randint(1, 40)
        rows = t.shape(
            -(-t.count(self.dtype) // (t.size * max(inner, columns))), t.form.randint(1, 2)
        )
        self.a = t.each([slices * rows[0], *rows[1:], inner], self.dtype, "whole")
        self.b = t.each([inner, columns], self.dtype, "whole")
        bias = t.each([columns], self.dtype, "whole")[t.rank]
        quantized = self.dtype in NARROW_FLOATS and t.maybe(0.1)
        trans_a, trans_b = len(rows) == 1 and not quantized and t.maybe(0.2), t.maybe(0.3)
        a, b = self.a[t.rank], self.b[t.rank]
        self.operands = (
            uc.MXFP8(*map(t.given, dense.quantize(a)))
            if quantized
            else t.given(a.T if trans_a else a),
            t.given(b.T if trans_b else b),
        )
        self.plain = not quantized and not trans_a
        self.options: dict[str, Any] = {"trans_a": trans_a, "trans_b": trans_b}
        if quantized or t.maybe(0.2):
            self.dtype = self.options["out_dtype"] = t.form.choice(FLOATS)
        self.bias: Any = 0
        if t.maybe(0.5):
            self.options["bias"], self.bias = t.given(bias), bias.astype(np.float32)


def _product(a: Array, b: Array) -> Array:
    flat = a.astype(np.float32).reshape(-1, len(b)) @ b.astype(np.float32)
    return flat.reshape(*a.shape[:-1], b.shape[1])


def all_gather_matmul(t: Trial) -> None:
    m = _Matmul(t, 1)
    gathered, both = np.concatenate(m.a), m.plain and t.maybe(0.3)
    found = t.run(uc.all_gather_matmul, *m.operands, return_gathered=both, **m.options)
    if both:
        t.same(found[1], gathered, "the gathered operand")
    t.close(found[0] if both else found, _product(gathered, m.b[t.rank]) + m.bias, m.dtype)


def matmul_reduce_scatter(t: Trial) -> None:
    m = _Matmul(t, t.size)
    rows = len(m.a[0]) // t.size
    lefts = np.concatenate([a[t.rank * rows : (t.rank + 1) * rows] for a in m.a], -1)
    found = t.run(uc.matmul_reduce_scatter, *m.operands, **m.options)
    t.close(found, _product(lefts, np.concatenate(m.b)) + m.bias, m.dtype)


def all_reduce_rmsnorm(t: Trial) -> None:
    dtype, eps = t.form.choice(FLOATS), t.form.choice((1e-6, 0.01))
    shape = t.shape(t.count(dtype))
    parts, residual = t.each(shape, dtype), t.each(shape, dtype)[t.rank]
    weight = t.array(shape[-1:], dtype)
    inputs = map(t.given, (parts[t.rank], residual, weight))
    normed, h = t.run(uc.all_reduce_rmsnorm, *inputs, eps=eps)
    total = dense.fold([*parts, residual])
    t.same(h, total.astype(dtype), "the sum")
    wide = total.astype(np.float64)
    root = np.sqrt((wide * wide).sum(-1, keepdims=True) / max(shape[-1], 1) + eps)
    t.close(normed, wide / root * weight.astype(np.float64), dtype, _tolerance(dtype))


def swap_batch_vocab(t: Trial) -> None:
    dtype, tokens = t.form.choice(MOVABLE), t.form.randint(1, 3)
    requests, vocab = t.shape(-(-t.count(dtype) // (t.size * tokens)), 2)
    rows = requests * tokens
    logits = t.array([t.size * rows, t.size * vocab], dtype, "bits")
    shard = t.given(dense.piece(logits, [vocab] * t.size, t.rank, 1))
    found = t.run(uc.swap_batch_vocab, shard, tokens_per_request=tokens)
    t.same(found, dense.piece(logits, [rows] * t.size, t.rank))


def helix_all_to_all(t: Trial) -> None:
    dtype = t.form.choice(FLOATS)
    *leading, width = t.shape(-(-t.count(dtype) // t.size))
    wholes = (
        t.array([t.size, *leading, t.size, width], dtype, "bits"),
        t.array([t.size, *leading, t.size, t.form.choice((2, 4))], _FLOAT32, "bits"),
    )
    results = t.run(uc.helix_all_to_all, *(t.given(whole[t.rank]) for whole in wholes))
    for found, whole in zip(results, wholes, strict=True):
        t.same(found, whole.swapaxes(0, -2)[t.rank])


def helix_merge(t: Trial) -> None:
    dtype = t.form.choice(FLOATS)
    *leading, width = t.shape(-(-t.count(dtype) // t.size))
    shards = [t.size, *leading, t.size]
    outputs, stats = t.array([*shards, width], dtype), np.empty([*shards, 2], np.float32)
    stats[..., 0] = t.array(shards, _FLOAT32)
    stats[..., 1] = np.abs(t.array(shards, _FLOAT32, "whole"))  # a fifth of the shards are empty
    found = t.run(uc.helix_merge, t.given(outputs[t.rank]), t.given(stats[t.rank]))
    weights = stats[..., t.rank, 1:] * np.exp(stats[..., t.rank, :1], dtype=np.float64)
    total = (weights * outputs[..., t.rank, :].astype(np.float64)).sum(0)
    t.close(found, total / np.maximum(weights.sum(0), 1e-300), dtype, _tolerance(dtype))


def moe(t: Trial) -> None:
    """A dispatch and its combine. The routing changes from call to call."""
    dtype, top_k, local = t.form.choice(NARROW_FLOATS), t.form.randint(1, 4), t.form.randint(1, 4)
    mean, width = t.shape(-(-t.count(dtype) // (t.size * top_k)), 2)
    counts, layout = t.lengths(mean), t.form.choice(("expert", "rank"))
    quant, limit = "mxfp8" if t.maybe(0.15) else None, max(counts) + 1 if t.maybe(0.25) else None
    slots, experts = [sum(counts), top_k], local * t.size
    ids: Array = (t.array(slots, _DRAW) % (experts + 1)).astype(
        t.form.choice((np.int32, np.int64))
    ) - 1
    x, weights = t.array([sum(counts), width], dtype), t.array(slots, _FLOAT32)
    mine = [t.given(dense.piece(whole, counts, t.rank)) for whole in (x, ids, weights)]
    d = t.run(uc.moe_dispatch, *mine, experts, layout=layout, quant=quant, max_tokens=limit)

    # A token has a row for each of its slots, or for each rank. `keys` orders them; -1 is no row.
    here, local_ids = ids // local == t.rank, ids - t.rank * local
    if layout == "expert":
        order = np.argsort(local_ids[here], kind="stable")
        tokens, columns = (index[order] for index in here.nonzero())
        keys, row_ids, row_weights = (
            ids,
            local_ids[tokens, columns, None],
            weights[tokens, columns, None],
        )
    else:
        ranks = np.arange(t.size)
        keys = np.where((ids[..., None] // local == ranks).any(1), ranks, -1)
        tokens = here.any(1).nonzero()[0]
        columns = np.full_like(tokens, t.rank)
        row_ids, row_weights = (
            np.where(here, local_ids, -1)[tokens],
            np.where(here, weights, 0)[tokens],
        )

    def padded(rows: Array, fill: float = 0) -> Array:
        if limit is None:
            return rows
        length = t.size * limit * (top_k if layout == "expert" else 1)
        return np.concatenate(
            [rows, np.full((length - len(rows), rows.shape[1]), fill, rows.dtype)]
        )

    if quant:
        for found, expected in zip(d.x, dense.quantize(x[tokens]), strict=True):
            t.same(found, padded(expected), "x")
    else:
        t.same(d.x, padded(x[tokens]), "x")
    t.same(d.topk_ids, padded(row_ids, -1), "topk_ids")
    t.same(d.topk_weights, padded(row_weights), "topk_weights")
    t.same(d.tokens_per_expert, np.bincount(local_ids[here], minlength=local), "tokens_per_expert")

    # Factors of 0, 1 and 2 round nothing, so only the order of summation decides the bits.
    y, factors = t.array([*keys.shape, width], dtype), t.array([*keys.shape, 1], _FLOAT32, "whole")
    weighted = t.maybe(0.6)
    t.dawdle()
    found = t.call(
        uc.moe_combine,
        t.given(padded(y[tokens, columns], np.nan)),
        d.handle,
        weights=t.given(padded(factors[tokens, columns])) if weighted else None,
    )
    keys, y, factors = (dense.piece(whole, counts, t.rank) for whole in (keys, y, factors))
    terms = y.astype(np.float32) * (factors if weighted else 1) * (keys >= 0)[..., None]
    rising = terms[np.arange(len(keys)), np.argsort(keys, kind="stable").T]
    t.close(found, dense.fold([*rising]).astype(dtype).astype(np.float32), dtype)
