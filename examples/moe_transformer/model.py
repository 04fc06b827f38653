"""A small MoE transformer. A layout supplies the steps that depend on where the weights are."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from frameworks import Framework, Tensor

VOCABULARY, SEQUENCE, BATCH = 32, 16, 8
LAYERS, HIDDEN, HEAD = 2, 32, 8
EXPERTS, TOP_K, EXPERT_HIDDEN = 4, 2, 32


class Layout(Protocol):
    def project_in(self, x: Tensor, weight: Tensor) -> Tensor: ...

    def project_out(self, x: Tensor, weight: Tensor) -> Tensor: ...

    def experts(self, x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor: ...


def initial_weights() -> dict[str, Any]:
    """In float64: with float32's rounding, a near tie in the router would part two equal runs."""
    random = np.random.default_rng(0)
    shapes: dict[str, tuple[int, ...]] = {
        "embedding": (VOCABULARY, HIDDEN),
        "unembedding": (HIDDEN, VOCABULARY),
    }
    for layer in range(LAYERS):
        shapes |= {
            f"{layer}.qkv": (HIDDEN, 3 * HIDDEN),  # columns by head, then q, k, v
            f"{layer}.out": (HIDDEN, HIDDEN),
            f"{layer}.router": (HIDDEN, EXPERTS),
            f"{layer}.up": (EXPERTS, HIDDEN, EXPERT_HIDDEN),
            f"{layer}.down": (EXPERTS, EXPERT_HIDDEN, HIDDEN),
        }
    return {name: random.normal(0, shape[-2] ** -0.5, shape) for name, shape in shapes.items()}


def batch(step: int) -> tuple[Any, Any]:
    """`[SEQUENCE, BATCH]` tokens and their successors. Each sequence counts in its own stride."""
    random = np.random.default_rng(step)
    start, stride = random.integers(0, VOCABULARY, BATCH), random.integers(1, 4, BATCH)
    tokens = (start + stride * np.arange(SEQUENCE + 1)[:, None]) % VOCABULARY
    return tokens[:-1], tokens[1:]


def loss(fw: Framework, layout: Layout, w: dict[str, Tensor], tokens: Any, targets: Any) -> Tensor:
    """These tokens' share of the whole batch's mean cross-entropy."""
    one_hot = np.eye(VOCABULARY)
    x = fw.tensor(one_hot[tokens]) @ w["embedding"]  # [sequence, batch, HIDDEN]
    for layer in range(LAYERS):
        qkv, out, *moe = (w[f"{layer}.{name}"] for name in ("qkv", "out", "router", "up", "down"))
        x = x + layout.project_out(attend(fw, layout.project_in(normalize(x), qkv)), out)
        x = x + layout.experts(normalize(x).reshape([-1, HIDDEN]), *moe).reshape(x.shape)
    log_odds = fw.nn.log_softmax(normalize(x) @ w["unembedding"], -1)
    return -(log_odds * fw.tensor(one_hot[targets])).sum() / (SEQUENCE * BATCH)


def normalize(x: Tensor) -> Tensor:
    return x * ((x * x).mean(-1, True) + 1e-6).rsqrt()


def attend(fw: Framework, qkv: Tensor) -> Tensor:
    """Causal attention over whole sequences, for however many heads `qkv` holds."""
    length, batch, _ = qkv.shape
    q, k, v = fw.permute(qkv.reshape([length, batch, -1, 3, HEAD]), 3, 1, 2, 0, 4).unbind(0)
    future = fw.tensor(np.triu(np.full((length, length), -1e9), 1))
    odds = fw.nn.softmax(q @ fw.permute(k, 0, 1, 3, 2) * HEAD**-0.5 + future, -1)
    return fw.permute(odds @ v, 2, 0, 1, 3).reshape([length, batch, -1])


def route(fw: Framework, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights."""
    best, ids = logits.topk(TOP_K)
    return ids, fw.nn.softmax(best, -1)


def expert(fw: Framework, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return fw.nn.silu(x @ up) @ down
