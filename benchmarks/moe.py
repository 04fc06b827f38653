"""MoE dispatch and combine beside the time to move their bytes at the card's copy rate."""

from __future__ import annotations

import functools
from typing import Any

import torch
from decode_ops import timed
from moe_work import HIDDEN, Work

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu

RANKS = 8


def main() -> None:
    rate = copy_rate()
    print(f"copy rate {rate / 1e6:.2f} TB/s, read plus written")
    with OneGpu(RANKS) as ranks:
        for skewed in (False, True):
            for tokens, layouts in ((128, ("expert", "padded")), (4096, ("expert", "rank"))):
                work = Work(ranks, tokens, skewed)
                for layout in layouts:
                    limit, times = nbytes(work, layout) / rate, measure(work, layout)
                    cells = (f"{name} {t:.0f} ({limit / t:.0%})" for name, t in times.items())
                    case = f"{layout}, {tokens} tokens, {'skewed' if skewed else 'uniform'}"
                    print(f"{case}: limit {limit:.0f}, {', '.join(cells)}")


def copy_rate() -> float:
    with OneGpu(1) as alone:
        x = torch.randn(1 << 28, device="cuda")
        out = torch.empty_like(x)
        # A kernel, as a graph's copy node is a sixth slower.
        return float(2 * x.nbytes / timed(alone, lambda rank: torch.neg(x, out=out), [-x], 0, 5))


def nbytes(work: Work, layout: str) -> int:
    """Of all ranks' tokens and used rows."""
    return sum(x.nbytes + work.rows(rank, layout).nbytes for rank, x in enumerate(work.x))


def measure(work: Work, layout: str) -> dict[str, float]:
    times = {"dispatch": dispatch(work, layout)}
    if work.tokens <= 128:
        times["with fp8"] = dispatch(work, layout, "fp8")
    if layout != "padded":
        times |= combines(work, layout)
    return times


def dispatch(work: Work, layout: str, quant: str | None = None) -> float:
    torch.cuda.empty_cache()  # at 4,096 tokens, the room for the worst routing is 30 GB
    results: dict[int, uc.Dispatched] = {}

    def call(rank: int) -> None:
        results[rank] = work.dispatch(rank, layout, quant=quant)

    def spoil() -> None:
        for result in results.values():
            (result.x.data if quant else result.x).view(torch.uint8).fill_(255)

    microseconds = work.ranks.microseconds(call, spoil, _calls(work))
    for rank, result in results.items():
        used = (result.topk_ids >= 0).any(-1)
        rows = uc.fp8_dequantize(result.x) if quant else result.x
        tolerance = 0.07 if quant else 0
        torch.testing.assert_close(
            rows[used].bfloat16(), work.rows(rank, layout), rtol=tolerance, atol=tolerance / 100
        )
    return microseconds


def combines(work: Work, layout: str) -> dict[str, float]:
    torch.cuda.empty_cache()
    ranks, expected = work.ranks, work.combined(layout)
    sent = ranks.each(lambda rank: work.dispatch(rank, layout, max_tokens=None))

    def combine(y: list[Any], rank: int) -> Any:
        weights = None if layout == "rank" else sent[rank].topk_weights
        return uc.moe_combine(y[rank], sent[rank].handle, weights=weights)

    plain = [each.x for each in sent]
    room = plain[0].new_empty(max(map(len, plain)), HIDDEN)
    shared = ranks.each(lambda r: uc.shared_like(room, group=ranks.groups[r])[: len(plain[r])])
    for target, y in zip(shared, plain, strict=True):
        target.copy_(y)
    return {
        name: timed(ranks, functools.partial(combine, y), expected, 0.01, _calls(work))
        for name, y in (("combine", plain), ("combine from shared tensors", shared))
    }


def _calls(work: Work) -> int:
    return 20 if work.tokens <= 128 else 1
