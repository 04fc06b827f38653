"""A small MoE transformer of ordinary modules, in either framework. It knows nothing of ranks."""

from __future__ import annotations

from typing import Any

import numpy as np

from frameworks import Framework, Tensor

VOCABULARY, SEQUENCE, BATCH = 31, 16, 8
LAYERS, HIDDEN, HEAD = 2, 32, 8
EXPERTS, TOP_K, EXPERT_HIDDEN = 4, 2, 32


def build(fw: Framework) -> Any:
    """From `[sequence, batch]` tokens to their logits."""

    def expert() -> Any:
        up, down = fw.linear(HIDDEN, EXPERT_HIDDEN), fw.linear(EXPERT_HIDDEN, HIDDEN)
        return fw.nn.Sequential(up, fw.nn.Tanh(), down)

    class MoE(fw.Module):
        top_k = TOP_K

        def __init__(self) -> None:
            super().__init__()
            self.router = fw.linear(HIDDEN, EXPERTS)
            self.experts = fw.ModuleList([expert() for _ in range(EXPERTS)])

        def forward(self, x: Tensor) -> Tensor:
            best, ids = self.router(x).topk(TOP_K)
            chosen = fw.tensor(np.eye(EXPERTS)[np.array(ids.tolist())])
            gates = (chosen * fw.nn.functional.softmax(best, -1).unsqueeze(-1)).sum(-2)
            return sum(gates[..., e : e + 1] * self.experts[e](x) for e in range(EXPERTS))

    class Block(fw.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv = fw.linear(HIDDEN, 3 * HIDDEN)  # its outputs go by head, then q, k, v
            self.out, self.moe = fw.linear(HIDDEN, HIDDEN), MoE()

        def forward(self, x: Tensor) -> Tensor:
            x = x + self.out(attend(fw, self.qkv(normalize(x))))
            return x + self.moe(normalize(x))

    class Transformer(fw.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = fw.nn.Embedding(VOCABULARY, HIDDEN)
            self.blocks = fw.nn.Sequential(*(Block() for _ in range(LAYERS)))
            self.head = fw.linear(HIDDEN, VOCABULARY)

        def forward(self, tokens: Tensor) -> Tensor:
            return self.head(normalize(self.blocks(self.embedding(tokens))))

    return Transformer()


def random_like(state: dict[str, Any]) -> dict[str, Any]:
    """Initial weights that are the same in both frameworks."""
    random = np.random.default_rng(0)
    return {name: random.normal(0, w.shape[1] ** -0.5, w.shape) for name, w in state.items()}


def batch(step: int) -> tuple[Any, Any]:
    """`[SEQUENCE, BATCH]` tokens and their successors. Each sequence counts in its own stride."""
    random = np.random.default_rng(step)
    start, stride = random.integers(0, VOCABULARY, BATCH), random.integers(1, 4, BATCH)
    tokens = (start + stride * np.arange(SEQUENCE + 1)[:, None]) % VOCABULARY
    return tokens[:-1], tokens[1:]


def normalize(x: Tensor) -> Tensor:
    return x * ((x * x).mean(-1, True) + 1e-6).rsqrt()


def attend(fw: Framework, qkv: Tensor) -> Tensor:
    """Causal attention over whole sequences, for however many heads `qkv` holds."""
    length, batch, _ = qkv.shape
    q, k, v = fw.permute(qkv.reshape([length, batch, -1, 3, HEAD]), 3, 1, 2, 0, 4).unbind(0)
    future = fw.tensor(np.triu(np.full((length, length), -1e9), 1))
    odds = fw.nn.functional.softmax(q @ fw.permute(k, 0, 1, 3, 2) * HEAD**-0.5 + future, -1)
    return fw.permute(odds @ v, 2, 0, 1, 3).reshape([length, batch, -1])
