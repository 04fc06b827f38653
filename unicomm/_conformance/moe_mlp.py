"""`moe_mlp` as a layer with a dense model, and routing that is uneven enough for spares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import unicomm as uc

from .._contracts.spec import Tensor
from .dense import Array, Parts
from .layers import Layer
from .rank import Rank


def skewed_routing(
    me: Rank, tokens: Sequence[int], top_k: int, experts: int, evenness: float = 0.3
) -> tuple[Parts, Parts]:
    """Ids and weights, as from `random_routing`, but with a few experts far ahead."""
    shares = me.rng.dirichlet([evenness] * experts)
    ids = [me.rng.choice(experts, (count, top_k), p=shares) for count in tokens]
    for table in ids:
        table[me.rng.random(table.shape) < 0.15] = -1
    return ids, [me.random(table.shape) for table in ids]


def activated(name: str, g: Array) -> Any:
    """It also takes the tiny imaginary parts of a complex step."""
    if name == "silu":
        return g / (1 + np.exp(-g))
    if name == "gelu_tanh":
        return g / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)))
    z = g / math.sqrt(2)
    erf = np.vectorize(math.erf, [float])(z.real)
    if np.iscomplexobj(z):
        erf = erf + 2j / math.sqrt(math.pi) * np.exp(-(z.real**2)) * z.imag
    return g / 2 * (1 + erf)


def mlp(
    me: Rank,
    dtype: str,
    routing: tuple[Parts, Parts],
    *,
    local: int = 2,
    width: int = 5,
    inner: int = 3,
    **options: Any,
) -> Layer:
    ids, weights = routing

    def distributed(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return uc.moe_mlp(x, me.mine(ids), weights, gate_up, down, **options, group=me.group)

    def model(r: int, x: Parts, weights: Parts, gate_up: Parts, down: Parts) -> Any:
        hidden = np.einsum("tkih,th->tki", np.concatenate(gate_up)[ids[r]], x[r])
        active = activated(options.get("activation", "silu"), hidden[..., :inner])
        weighted = active * hidden[..., inner:] * (weights[r] * (ids[r] >= 0))[..., None]
        return np.einsum("tkhi,tki->th", np.concatenate(down)[ids[r]], weighted)

    def matrices(rows: int, columns: int) -> Parts:
        scale = max(columns, 1) ** -0.5
        return [(w * scale).astype(dtype) for w in me.each([local, rows, columns])]

    x = [me.random([len(table), width], dtype) for table in ids]
    operands = [x, weights, matrices(2 * inner, width), matrices(width, inner)]
    return Layer(operands, distributed, model)
