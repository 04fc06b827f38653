"""The tokens and routing of the MoE benchmarks, and what a dense computation makes of them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from decode_ops import randoms, timed

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu


class Model(NamedTuple):
    name: str
    hidden: int
    top_k: int
    experts: int


DEEPSEEK, QWEN3 = Model("DeepSeek", 7168, 8, 256), Model("Qwen3", 2048, 8, 128)
MODELS = DEEPSEEK, QWEN3, Model("gpt-oss", 2880, 4, 128), Model("Mixtral", 4096, 2, 8)
#: The experts' kernel reads and writes all rows up to this many tokens a rank. Beyond, it would
#: take as long as a dispatch and hide the differences, so it takes one token's.
_TOUCHED_TOKENS = 64


def moe_ranks(size: int, max_sms: int | None = None, staged: bool = False) -> OneGpu:
    """Graphs' memory is mapped unless `staged`. A pool would only hold that of the warm-up."""
    with mock.patch.dict(os.environ, UNICOMM_SHARED_MEMORY_MB="0" if staged else "1"):
        ranks = OneGpu(size)
        blocks = ranks.blocks  # it connects, and so reads the variable
    if max_sms and max_sms < blocks:
        ranks.each(lambda rank: ranks.groups[rank].configure(max_sms=max_sms))
    return ranks


class Work:
    """If skewed, the n-th expert has 1/n of the odds of the first, so rank 0 is busiest."""

    def __init__(
        self, ranks: OneGpu, tokens: int, model: Model = DEEPSEEK, skewed: bool = False
    ) -> None:
        torch.manual_seed(tokens)
        self.ranks, self.tokens, self.model = ranks, tokens, model
        self.local = model.experts // ranks.size
        odds = torch.arange(1, model.experts + 1, device="cuda").float() ** -float(skewed)
        self.x = randoms(ranks, tokens, model.hidden)
        self.ids = [odds.expand(tokens, -1).multinomial(model.top_k).int() for _ in self.x]
        self.weights = [torch.rand(tokens, model.top_k, device="cuda") for _ in self.x]
        self.calls = 20 if tokens <= 128 else 4 if tokens <= 1024 else 2
        self.experts(self.x[0])  # loading a kernel beside a spinning rank would wait for it

    def dispatch(self, rank: int, layout: str, **options: Any) -> uc.Dispatched:
        tensors, group = (self.x[rank], self.ids[rank], self.weights[rank]), self.ranks.groups[rank]
        options = {"max_tokens": self.tokens, "zero_fill": False, **options}
        return uc.moe_dispatch(*tensors, self.model.experts, layout, group=group, **options)

    def experts(self, rows: Any) -> Any:
        """A kernel between dispatch and combine, which changes no value."""
        rows[: self.ranks.size * (self.tokens if self.tokens <= _TOUCHED_TOKENS else 1)].mul_(1)
        return rows

    def layer(self, layout: str, **options: Any) -> float:
        """The time of a dispatch, the experts' kernel and a combine without weights."""

        def run(rank: int) -> Any:
            sent = self.dispatch(rank, layout, **options)
            return uc.moe_combine(self.experts(sent.x), sent.handle)

        return self.timed(run, self.combined(layout))

    def timed(self, call: Callable[[int], Any], expected: list[Any]) -> float:
        if self.tokens > 1024:
            torch.cuda.empty_cache()  # the room for the worst routing is up to 30 GB
        return timed(self.ranks, call, expected, 0.01, self.calls)

    def rows(self, rank: int, layout: str) -> Any:
        """The used rows of the rank's dispatch."""
        ids = torch.cat(self.ids)
        here = ids // self.local == rank
        by_expert = here.nonzero()[ids[here].argsort(stable=True), 0]
        return torch.cat(self.x)[here.any(1) if layout == "rank" else by_expert]

    def combined(self, layout: str, weighted: bool = False) -> list[Any]:
        """Each rank's combine of the dispatched rows."""
        if layout == "rank":
            owners = (torch.nn.functional.one_hot(ids.long() // self.local) for ids in self.ids)
            factors = [each.amax(1).sum(1) for each in owners]
        else:
            factors = [(weights ** int(weighted)).sum(1) for weights in self.weights]
        return [x.float() * factor[:, None] for x, factor in zip(self.x, factors, strict=True)]
