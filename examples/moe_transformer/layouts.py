"""The model on one process without unicomm, and on four ranks with it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from frameworks import Framework, Tensor
from model import EXPERTS, expert, route

import unicomm as uc


class Dense:
    def __init__(self, fw: Framework) -> None:
        self.fw = fw

    def project_in(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight

    def project_out(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight

    def experts(self, x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
        ids, weights = route(self.fw, x @ router)
        chosen = self.fw.tensor(np.eye(EXPERTS)[ids.numpy()])
        gates = (chosen * weights.unsqueeze(-1)).sum(1)
        return sum(gates[:, e : e + 1] * expert(self.fw, x, up[e], down[e]) for e in range(EXPERTS))


class Parallel:
    """TP = 2 x EP = 2.

    A TP pair divides the heads and each expert's hidden units, and between layers the sequence.
    An EP pair divides the experts and the batch.
    """

    def __init__(self, fw: Framework, world: uc.Group) -> None:
        tp, ep = world.split(color=world.rank // 2), world.split(color=world.rank % 2)
        assert tp is not None
        assert ep is not None
        self.fw, self.tp, self.ep = fw, tp, ep

    def project_in(self, x: Tensor, weight: Tensor) -> Tensor:
        return uc.all_gather_matmul(x, weight, group=self.tp)

    def project_out(self, x: Tensor, weight: Tensor) -> Tensor:
        return uc.matmul_reduce_scatter(x, weight, group=self.tp)

    def experts(self, x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
        logits, x = uc.all_gather_matmul(x, router, return_gathered=True, group=self.tp)
        ids, weights = route(self.fw, logits)
        d = uc.moe_dispatch(x, ids, weights, EXPERTS, group=self.ep)
        spans = itertools.pairwise([0, *itertools.accumulate(d.tokens_per_expert.tolist())])
        rows = [expert(self.fw, d.x[a:b], up[e], down[e]) for e, (a, b) in enumerate(spans)]
        partial = uc.moe_combine(self.fw.xp.concat(rows), d.handle, weights=d.topk_weights)
        return uc.reduce_scatter(partial, group=self.tp)

    def shard(self, name: str, array: Any) -> Any:
        """This rank's part of a weight, or of the `[sequence, batch]` tokens."""
        for group, axis in zip((self.tp, self.ep), _axes(name), strict=True):
            if axis is not None:
                array = np.split(array, group.size, axis)[group.rank]
        return array

    def sum_gradient(self, name: str, gradient: Tensor) -> None:
        """Adds up the gradients of a weight's copies.

        unicomm's gradients are those of the sum of all ranks' losses. So a weight that only this
        rank holds has its whole gradient already, and nothing is averaged.
        """
        for group, axis in zip((self.tp, self.ep), _axes(name), strict=True):
            if axis is None:
                uc.all_reduce(gradient, out=gradient, group=group)


def _axes(name: str) -> tuple[int | None, int | None]:
    """The axes that TP and EP divide. With None, each rank of the pair holds a copy."""
    divided = {"qkv": (1, None), "out": (0, None), "up": (2, 0), "down": (1, 0), "tokens": (0, 1)}
    return divided.get(name.rpartition(".")[2], (None, None))
