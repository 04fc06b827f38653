"""A MoE dispatch and combine beside TensorRT-LLM's and DeepEP's, from 1 to 4,096 tokens."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import moe_deep_ep
import torch
from moe_trtllm import AllToAll
from moe_work import DEEPSEEK, MODELS, QWEN3, Model, Work, moe_ranks

_TOKENS = 1, 4, 16, 64, 128, 1024, 4096
#: DeepEP takes only multiples of 256, so engines pad gpt-oss's rows for it.
_PADDED_MODELS = [model._replace(hidden=-(-model.hidden // 256) * 256) for model in MODELS]
#: Ranks, SMs of each, the layout, the models, and their tokens.
_BESIDE_DEEP_EP = [
    (8, 16, "rank", _PADDED_MODELS, (1, 16, 128, 1024, 4096)),
    (4, 16, "rank", (DEEPSEEK, QWEN3), (1024, 4096)),
    (8, 4, "rank", (DEEPSEEK, QWEN3), (1024, 4096)),
    (8, 16, "expert", (DEEPSEEK, QWEN3), (1024, 4096)),
]


def beside_trtllm(
    sizes: Sequence[int] = (4, 8),
    models: Sequence[Model] = MODELS,
    counts: Sequence[int] = _TOKENS,
    skews: Sequence[bool] = (False, True),
) -> None:
    for size in sizes:
        with moe_ranks(size) as ranks:
            for skewed, model in itertools.product(skews, models):
                cells = []
                for tokens in counts:
                    work = Work(ranks, tokens, model, skewed)
                    ours = work.layer("rank")
                    theirs = min(_trtllm(work, overlap) for overlap in (False, True))
                    cells.append(f"{tokens}: {ours:.1f}/{theirs:.1f}={theirs / ours:.2f}")
                print(f"W={size} {model.name}{' skewed' * skewed}  {'  '.join(cells)}", flush=True)


def _trtllm(work: Work, overlap: bool) -> float:
    peer = AllToAll(work.x, work.model.top_k, work.model.experts, overlap)
    outs = [torch.empty_like(x) for x in work.x]

    def dispatch(rank: int) -> Any:
        return peer.dispatch(rank, work.x[rank], work.ids[rank], work.weights[rank])

    def layer(rank: int) -> Any:
        work.experts(dispatch(rank))
        return peer.combine(rank, outs[rank])

    # Loading a kernel waits for the device, so it must not happen beside a spinning rank.
    alone = AllToAll(work.x[:1], work.model.top_k, work.model.experts, overlap)
    alone.dispatch(0, work.x[0], work.ids[0], work.weights[0])
    alone.combine(0, outs[0])
    work.ranks.each(dispatch)
    work.ranks.each(lambda rank: peer.combine(rank, outs[rank]))
    return work.timed(layer, work.combined("rank"))


def build_deep_ep(cases: Sequence[Any] = _BESIDE_DEEP_EP) -> None:
    shapes = [
        moe_deep_ep.Shape(size, sms, layout == "expert", tokens, *model[1:])
        for size, sms, layout, models, counts in cases
        for model, tokens in itertools.product(models, counts)
    ]
    with ThreadPoolExecutor() as compilers:
        [*compilers.map(moe_deep_ep.library, shapes)]


def beside_deep_ep(cases: Sequence[Any] = _BESIDE_DEEP_EP) -> None:
    build_deep_ep(cases)
    for size, sms, layout, models, counts in cases:
        ratios: dict[bool, list[float]] = {}
        with moe_ranks(size, sms) as ranks:
            for model in models:
                cells = []
                for tokens in counts:
                    work = Work(ranks, tokens, model)
                    theirs = _deep_ep(work, sms, layout)
                    for presum in (False, True)[: 1 + (layout == "expert")]:
                        ours = work.layer(layout, presum=presum)
                        times = f"{ours:.1f}/{theirs:.1f}={theirs / ours:.2f}"
                        cells.append(f"{tokens}{' presum' * presum}: {times}")
                        if model in (DEEPSEEK, QWEN3) and tokens >= 1024:
                            ratios.setdefault(presum, []).append(theirs / ours)
                print(f"W={size} {sms} SMs {layout} {model.name}  {'  '.join(cells)}", flush=True)
        for presum, found in ratios.items():
            mean = statistics.geometric_mean(found)
            print(f"  DeepSeek and Qwen3 from 1,024 tokens{', presum' * presum}: {mean:.2f}x")


def _deep_ep(work: Work, sms: int, layout: str) -> float:
    """Its epilogues run on the rank's SMs or on all, whichever is faster."""
    shape = moe_deep_ep.Shape(
        work.ranks.size, sms, layout == "expert", work.tokens, *work.model[1:]
    )
    rows = max(len(work.rows(rank, layout)) for rank in range(work.ranks.size))
    peer = moe_deep_ep.Buffers(shape, work.x, work.ids, work.weights, rows)

    def time_with(all_sms: bool) -> float:
        def layer(rank: int) -> Any:
            work.experts(peer.dispatch(rank, all_sms))
            return peer.combine(rank, all_sms)

        return work.timed(layer, work.combined(layout))

    return min(time_with(False), time_with(True))
