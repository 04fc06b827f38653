"""Brings tokens to another library's module of stacked experts, of which this rank holds some."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

import unicomm as uc
from _unicomm_shared.layers import replicas, shares
from _unicomm_shared.layers.stacks import Stacks, activations
from unicomm.plugin import Tensor

from ._toolkit import TorchToolkit

_KIT = TorchToolkit()
_ACTIVATIONS = activations(_KIT)

#: From `[T, H]` tokens and their `[T, K]` ids and weights to `[T, H]` results.
Mix = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class ByMoeMlp:
    """A `Mix` for experts that `moe_mlp` can express. `weight` gives this rank's part of one."""

    stacks: Stacks
    weight: Callable[[str], Tensor]
    group: uc.Group
    spare_experts: int = 0
    max_tokens: int | None = None

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate_up, down, activation = self.stacks
        return uc.moe_mlp(
            x,
            ids,
            weights,
            self.weight(gate_up),
            self.weight(down),
            activation=activation,
            max_tokens=self.max_tokens,
            spare_experts=self.spare_experts,
            group=self.group,
        )

    def on_one_token(self, x: Tensor, ids: list[int], weights: Tensor) -> Tensor:
        """Without gradients, for a token that all ranks hold, and so need not dispatch."""
        gate_up, down = map(self.weight, self.stacks[:2])
        first, count = self.group.rank * len(down), len(down)
        mine = [(slot, e - first) for slot, e in enumerate(ids) if 0 <= e - first < count]
        results = x.new_zeros(len(ids), len(x))
        if mine:
            gates, ups = torch.stack([gate_up[e].mv(x) for _, e in mine]).chunk(2, 1)
            active = _ACTIVATIONS[self.stacks.activation](gates) * ups
            for (slot, e), row in zip(mine, active, strict=True):
                torch.mv(down[e], row, out=results[slot])
        return weights.to(x.dtype) @ uc.all_reduce(results, group=self.group)


@dataclass
class ByOwnForward:
    """A `Mix` for any experts. `forward` is that of this rank's, which it counts from 0."""

    forward: Mix
    num_experts: int
    group: uc.Group

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        d = uc.moe_dispatch(x, ids, weights, self.num_experts, presum=True, group=self.group)
        rows = d.x, d.topk_ids, d.topk_weights.to(weights.dtype)
        if not len(d.x):  # the experts run all the same, so that every rank has one graph
            rows = (
                rows[0].sum(0, keepdim=True),
                ids.new_zeros(1, 1),
                rows[2].sum(0, keepdim=True),
            )
        # Ranks must send one type, whatever their experts' code makes of their rows.
        return uc.moe_combine(self.forward(*rows)[: len(d.x)].to(x.dtype), d.handle)


def on_shared_batch(mix: Mix, sharers: uc.Group, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """For ranks that hold the same tokens. Each sends its share, so a token counts once."""
    sizes = shares.sizes(len(x), sharers.size)
    x, weights = (replicas.take_part(_KIT, sharers, t, 0, sizes) for t in (x, weights))
    y = mix(x, ids.split(sizes)[sharers.rank], weights)
    return replicas.join_parts(_KIT, sharers, y, 0, sizes)
