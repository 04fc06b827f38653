"""The tokens and routing of the MoE benchmarks, and what a dense computation makes of them."""

from __future__ import annotations

from typing import Any

import torch
from decode_ops import randoms

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu

HIDDEN, TOP_K, EXPERTS = 7168, 8, 256


class Work:
    """If skewed, the n-th expert has 1/n of the odds of the first, so rank 0 is busiest."""

    def __init__(self, ranks: OneGpu, tokens: int, skewed: bool = False) -> None:
        torch.manual_seed(tokens)
        self.ranks, self.tokens, self.local = ranks, tokens, EXPERTS // ranks.size
        odds = torch.arange(1, EXPERTS + 1, device="cuda").float() ** -float(skewed)
        self.x = randoms(ranks, tokens, HIDDEN)
        self.ids = [odds.expand(tokens, -1).multinomial(TOP_K).int() for _ in self.x]
        self.weights = [torch.rand(tokens, TOP_K, device="cuda") for _ in self.x]

    def dispatch(self, rank: int, layout: str, **options: Any) -> uc.Dispatched:
        tensors = self.x[rank], self.ids[rank], self.weights[rank]
        options = {"max_tokens": self.tokens, "zero_fill": False, **options}
        return uc.moe_dispatch(*tensors, EXPERTS, layout, group=self.ranks.groups[rank], **options)

    def rows(self, rank: int, layout: str) -> Any:
        """The used rows of the rank's dispatch."""
        ids = torch.cat(self.ids)
        here = ids // self.local == rank
        by_expert = here.nonzero()[ids[here].argsort(stable=True), 0]
        return torch.cat(self.x)[here.any(1) if layout == "rank" else by_expert]

    def combined(self, layout: str) -> list[Any]:
        """Each rank's combine of the dispatched rows, weighted unless the layout is "rank"."""
        if layout == "rank":
            owners = (torch.nn.functional.one_hot(ids.long() // self.local) for ids in self.ids)
            factors = [each.amax(1).sum(1) for each in owners]
        else:
            factors = [weights.sum(1) for weights in self.weights]
        return [x.float() * factor[:, None] for x, factor in zip(self.x, factors, strict=True)]
