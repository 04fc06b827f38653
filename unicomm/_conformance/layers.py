"""Each op as a layer, and the check of its gradients against a dense model of all the ranks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import unicomm as uc

from .._contracts.spec import Tensor
from . import dense
from .dense import Array, Parts
from .moe_layer import random_routing
from .rank import Rank


class Layer(NamedTuple):
    #: For each operand, every rank's array.
    operands: Sequence[Parts]
    #: From this rank's operands to its outputs.
    distributed: Callable[..., Any]
    #: From a rank's number and every rank's operands to that rank's outputs. It must
    #: hold for complex numbers too, so no abs, max or comparison of an operand.
    model: Callable[..., Any]


def all_reduce(me: Rank, dtype: str, op: str = "sum") -> Layer:
    return Layer(
        [me.each([3, 5], dtype)],
        lambda x: uc.all_reduce(x, op=op, group=me.group),
        lambda r, x: sum(x) / (me.size if op == "avg" else 1),
    )


def all_gather(me: Rank, dtype: str) -> Layer:
    sizes = dense.uneven(me.size)
    return Layer(
        [[me.random([2, length], dtype) for length in sizes]],
        lambda x: uc.all_gather(x, dim=-1, sizes=sizes, group=me.group),
        lambda r, x: np.concatenate(x, -1),
    )


def reduce_scatter(me: Rank, dtype: str, op: str = "sum") -> Layer:
    sizes = dense.uneven(me.size)
    return Layer(
        [me.each([2, sum(sizes)], dtype)],
        lambda x: uc.reduce_scatter(x, dim=1, sizes=sizes, op=op, group=me.group),
        lambda r, x: dense.cut(np.sum(x, 0), sizes, 1)[r] / (me.size if op == "avg" else 1),
    )


def broadcast(me: Rank, dtype: str) -> Layer:
    return Layer(
        [me.each([2, 3], dtype)],
        lambda x: uc.broadcast(x, src=me.size - 1, group=me.group),
        lambda r, x: x[-1],
    )


def all_to_all(me: Rank, dtype: str) -> Layer:
    return Layer(
        [me.each([2, 2 * me.size], dtype)],
        lambda x: uc.all_to_all(x, split_dim=1, group=me.group),
        lambda r, x: np.concatenate([part[:, 2 * r : 2 * r + 2] for part in x]),
    )


def all_to_all_of_several(me: Rank, dtype: str) -> Layer:
    sizes = me.rng.integers(0, 4, (me.size, me.size)).tolist()
    labels = me.tensor(np.arange(sum(sizes[me.rank])))
    return Layer(
        [[me.random([sum(row), width], dtype) for row in sizes] for width in (2, 3)],
        lambda x, y: uc.all_to_all((x, labels, y), send_sizes=sizes[me.rank], group=me.group)[::2],
        lambda r, *xs: [
            np.concatenate([dense.cut(x[p], sizes[p])[r] for p in range(me.size)]) for x in xs
        ],
    )


def swap_batch_vocab(me: Rank, dtype: str) -> Layer:
    return Layer(
        [me.each([2 * me.size, 3], dtype)],
        lambda x: uc.swap_batch_vocab(x, tokens_per_request=2, group=me.group),
        lambda r, x: np.concatenate(x, 1)[2 * r : 2 * r + 2],
    )


def shards(parts: Parts, rank: int) -> Array:
    return np.concatenate([part[..., rank, None, :] for part in parts], -2)


def helix_all_to_all(me: Rank, dtype: str) -> Layer:
    return Layer(
        [me.each([2, me.size, 5], dtype), me.each([2, me.size, 4])],
        lambda partial, stats: uc.helix_all_to_all(partial, stats, group=me.group),
        lambda r, partial, stats: (shards(partial, r), shards(stats, r)),
    )


def helix_merge(me: Rank, dtype: str) -> Layer:
    def model(r: int, partial: Parts, stats: Parts) -> Any:
        pairs = shards(stats, r)
        weights = np.exp(pairs[..., :1]) * pairs[..., 1:]
        return (weights * shards(partial, r)).sum(-2) / weights.sum(-2)

    return Layer(
        [me.each([3, me.size, 5], dtype), [abs(s) + 0.5 for s in me.each([3, me.size, 2])]],
        lambda partial, stats: uc.helix_merge(partial, stats, group=me.group),
        model,
    )


def all_reduce_rmsnorm(me: Rank, dtype: str, offset: float = 0) -> Layer:
    def model(r: int, x: Parts, residual: Parts, weight: Parts) -> Any:
        h = sum(x) + residual[r]
        return dense.rmsnorm(h, weight[r] + offset, 0.1), h

    return Layer(
        [me.each([2, 3, 9], dtype), me.each([2, 3, 9], dtype), me.each([9], dtype)],
        lambda *operands: uc.all_reduce_rmsnorm(
            *operands, eps=0.1, weight_offset=offset, group=me.group
        ),
        model,
    )


def matmul(me: Rank, dtype: str, scatter: bool, transposed: bool = False, rows: int = 2) -> Layer:
    def model(r: int, a: Parts, b: Parts, bias: Parts) -> Any:
        a, b = ([part.T if transposed else part for part in parts] for parts in (a, b))
        if scatter:
            return sum(a[p][r * rows : (r + 1) * rows] @ b[p] for p in range(me.size)) + bias[r]
        return np.concatenate(a) @ b[r] + bias[r], np.concatenate(a)

    op: Any = functools.partial(uc.all_gather_matmul, return_gathered=True)
    op = uc.matmul_reduce_scatter if scatter else op
    options = {"trans_a": transposed, "trans_b": transposed, "group": me.group}
    shapes = ([5, rows * me.size], [4, 5]) if transposed else ([rows * me.size, 3, 5], [5, 4])
    return Layer(
        [me.each(shape, dtype) for shape in (*shapes, [4])],
        lambda a, b, bias: op(a, b, bias=bias, **options),
        model,
    )


def several_weights(
    me: Rank, dtype: str, transposed: bool = False, rows: int = 2, gathered: bool = False
) -> Layer:
    """Three weights, whose widths differ between ranks too. Only the second has a bias."""

    def distributed(a: Tensor, *weights: Tensor) -> Any:
        options = {"trans_a": transposed, "trans_b": transposed, "return_gathered": gathered}
        found = uc.all_gather_matmul(
            a, weights[:3], bias=(None, weights[3], None), **options, group=me.group
        )
        return (*found[0], found[1]) if gathered else found

    def model(r: int, a: Parts, *weights: Parts) -> Any:
        whole = np.concatenate([part.T if transposed else part for part in a])
        q, k, v = (whole @ (b[r].T if transposed else b[r]) for b in weights[:3])
        return (q, k + weights[3][r], v, whole)[: 3 + gathered]

    # In the backward pass rank 1 adds three products, and rank 0 joins their operands.
    widths = [3] * me.size, [2] * me.size, me.by_rank([1, 12, 3, 1])
    shape = [16, rows] if transposed else [rows, 3, 16]
    weights = [[me.random([n, 16] if transposed else [16, n], dtype) for n in ns] for ns in widths]
    return Layer([me.each(shape, dtype), *weights, me.each([2], dtype)], distributed, model)


def weight_gradient(me: Rank, scatter: bool, quant: str | None = None) -> Layer:
    """`trans_a` on 3-D operands. With `quant`, `a` is quantised, and must be frozen."""
    a, b = me.each([3, 2, 2 * me.size]), me.each([3, 2, 5])
    quantized = me.quantized(a[me.rank], quant) if quant else None

    def model(r: int, a: Parts, b: Parts) -> Any:
        if scatter:
            terms = (np.tensordot(a[p], b[p], ([0, 1], [0, 1])) for p in range(me.size))
            return sum(term[2 * r : 2 * r + 2] for term in terms)
        return np.tensordot(np.concatenate(a, -1), b[r], ([0, 1], [0, 1]))

    op: Any = uc.matmul_reduce_scatter if scatter else uc.all_gather_matmul
    return Layer(
        [[dense.through(quant, part) for part in a] if quant else a, b],
        lambda a, b: op(quantized or a, b, trans_a=True, out_dtype="float32", group=me.group),
        model,
    )


def moe(
    me: Rank,
    dtype: str,
    layout: str,
    max_tokens: int | None = None,
    routing: tuple[Parts, Parts] | None = None,
) -> Layer:
    """Each rank's experts share a matrix, and expert e scales its product by e + 1."""
    ids, weights = routing or random_routing(me, me.by_rank([5, 0, 7, 2]), 3, 2 * me.size)
    cast = me.kit.cast
    wide = "float64" if dtype == "float64" else "float32"

    def distributed(x: Tensor, weights: Tensor, matrix: Tensor) -> Tensor:
        d = uc.moe_dispatch(
            x, me.mine(ids), weights, 2 * me.size, layout, None, max_tokens, group=me.group
        )
        local = me.numpy(d.topk_ids)
        factors = me.tensor(np.where(local < 0, 0, local + 2 * me.rank + 1).astype(wide))
        if layout == "rank":
            factors = (factors * cast(d.topk_weights, wide)).sum(1)[:, None]
        y = cast(cast(d.x, wide) @ cast(matrix, wide) * factors, dtype)
        return uc.moe_combine(y, d.handle, weights=d.topk_weights if layout == "expert" else None)

    def model(r: int, x: Parts, weights: Parts, matrix: Parts) -> Any:
        matrices = np.array(matrix)[ids[r] // 2]
        return np.einsum("tk,th,tkhn->tn", weights[r] * (ids[r] + 1), x[r], matrices)

    x = [me.random([len(table), 6], dtype) for table in ids]
    return Layer([x, weights, me.each([6, 4], dtype)], distributed, model)


LAYERS: dict[str, Callable[[Rank, str], Layer]] = {
    "all_reduce": all_reduce,
    "all_reduce avg": functools.partial(all_reduce, op="avg"),
    "all_gather": all_gather,
    "reduce_scatter": reduce_scatter,
    "reduce_scatter avg": functools.partial(reduce_scatter, op="avg"),
    "broadcast": broadcast,
    "all_to_all": all_to_all,
    "all_to_all of several": all_to_all_of_several,
    "swap_batch_vocab": swap_batch_vocab,
    "helix_all_to_all": helix_all_to_all,
    "helix_merge": helix_merge,
    "all_reduce_rmsnorm": all_reduce_rmsnorm,
    "norm with an offset": functools.partial(all_reduce_rmsnorm, offset=1),
    "all_gather_matmul": functools.partial(matmul, scatter=False),
    "all_gather_matmul transposed": functools.partial(matmul, scatter=False, transposed=True),
    "all_gather_matmul of several": several_weights,
    "matmul_reduce_scatter": functools.partial(matmul, scatter=True),
    "matmul_reduce_scatter transposed": functools.partial(matmul, scatter=True, transposed=True),
    "moe expert": functools.partial(moe, layout="expert"),
    "moe rank": functools.partial(moe, layout="rank"),
    "moe expert fixed": functools.partial(moe, layout="expert", max_tokens=7),
    "moe rank fixed": functools.partial(moe, layout="rank", max_tokens=8),
}


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def _derivatives(loss_terms: Callable[[], Array], x: Array) -> tuple[Array, float]:
    """The gradient, and the scale of its error.

    Complex steps lose no digits as differences do, and need nobody's autograd. Each term of a
    derivative is rounded on its own, so the error grows with their root sum of squares even where
    they cancel. Terms inside the model that cancel are near 1.
    """
    step, result, scale = 1e-30, np.empty(x.shape), 1.0
    for index in np.ndindex(x.shape):
        x[index] += step * 1j
        terms = loss_terms().imag / step
        x[index] = x[index].real
        result[index] = terms.sum()
        scale = max(scale, math.fabs(result[index]), math.sqrt(terms @ terms))
    return result, scale


def check(
    me: Rank,
    layer: Layer,
    precision: str = "float32",
    *,
    plain_sum: bool = False,
    frozen: Sequence[int] = (),
    ignored: Sequence[tuple[int, int]] = (),
    layout: str = "dense",
) -> None:
    """`frozen` operands need no gradient. `ignored` (rank, output) pairs stay out of the loss."""
    leaves = [[np.array(dense.wide(part), complex) for part in parts] for parts in layer.operands]

    def outputs(rank: int) -> tuple[Array, ...]:
        return as_tuple(layer.model(rank, *leaves))

    def loss_terms() -> Array:
        parts = [
            y if plain_sum else factors[rank][index] * y
            for rank in range(me.size)
            for index, y in enumerate(outputs(rank))
            if (rank, index) not in ignored
        ]
        return np.concatenate(parts, None)

    factors = [[me.random(y.shape) for y in outputs(rank)] for rank in range(me.size)]
    inputs = [
        me.mine(parts, layout, index not in frozen) for index, parts in enumerate(layer.operands)
    ]
    terms: Any = []
    results = zip(as_tuple(layer.distributed(*inputs)), outputs(me.rank), strict=True)
    for index, (y, expected) in enumerate(results):
        me.assert_close(y, expected.real, me.numpy(y).dtype.name, precision=precision)
        if (me.rank, index) not in ignored:
            y = me.kit.cast(y, "float32")
            terms.append((y if plain_sum else y * me.tensor(factors[me.rank][index])).sum())
    functools.reduce(operator.add, terms).backward()

    for index, (x, parts) in enumerate(zip(inputs, leaves, strict=True)):
        if index in frozen:
            assert x.grad is None, f"operand {index} is frozen, yet has a gradient"
            continue
        assert x.grad is not None, f"operand {index} has no gradient"
        grad, scale = _derivatives(loss_terms, parts[me.rank])
        dtype = layer.operands[index][0].dtype.name
        me.assert_close(x.grad, grad, dtype, precision=precision, scale=scale)
