"""Each MoE call alone, beside the time to move its bytes at the card's copy rate."""

from __future__ import annotations

from typing import Any

import torch
from decode_ops import timed
from moe_work import Work, moe_ranks

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu

RANKS = 8


def main() -> None:
    rate = copy_rate()
    print(f"copy rate {rate / 1e6:.2f} TB/s, read plus written")
    for staged in (False, True):
        with moe_ranks(RANKS, staged=staged) as ranks:
            for skewed in (False, True):
                for tokens, layout in ((128, "expert"), (4096, "expert"), (4096, "rank")):
                    work = Work(ranks, tokens, skewed=skewed)
                    limit, times = nbytes(work, layout) / rate, measure(work, layout)
                    cells = (f"{name} {t:.0f} ({limit / t:.0%})" for name, t in times.items())
                    case = f"{layout}, {tokens} tokens{', skewed' * skewed}{', staged' * staged}"
                    print(f"{case}: limit {limit:.0f}, {', '.join(cells)}", flush=True)
    with moe_ranks(1) as alone:
        work = Work(alone, 4096)
        plain, quantized = dispatch(work, "expert"), dispatch(work, "expert", "fp8")
        print(f"one rank, 4096 tokens: dispatch {plain:.0f}, with fp8 {quantized:.0f}")
        backward(work)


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
    times = {"dispatch": dispatch(work, layout), "with fp8": dispatch(work, layout, "fp8")}
    times["combine"] = combine(work, layout)
    if layout == "expert":
        times["with presum"] = combine(work, layout, presum=True)
    return times


def dispatch(work: Work, layout: str, quant: str | None = None) -> float:
    torch.cuda.empty_cache()  # at 4,096 tokens, the room for the worst routing is 30 GB
    results: dict[int, uc.Dispatched] = {}

    def call(rank: int) -> None:
        results.pop(rank, None)
        results[rank] = work.dispatch(rank, layout, quant=quant)

    def spoil() -> None:
        for result in results.values():
            (result.x.data if quant else result.x).view(torch.uint8).fill_(255)

    microseconds = work.ranks.microseconds(call, spoil, work.calls)
    torch.cuda.empty_cache()
    for rank, result in results.items():
        used = slice(int((result.topk_ids >= 0).any(-1).sum()))
        rows = uc.FP8(*(part[used] for part in result.x)) if quant else result.x[used]
        rows = uc.fp8_dequantize(rows) if quant else rows
        tolerance = 0.07 if quant else 0
        torch.testing.assert_close(
            rows.bfloat16(), work.rows(rank, layout), rtol=tolerance, atol=tolerance / 100
        )
    return microseconds


def combine(work: Work, layout: str, presum: bool = False) -> float:
    """Weighted, unless the layout is "rank"."""
    sent = work.ranks.each(lambda rank: work.dispatch(rank, layout, max_tokens=None, presum=presum))

    def call(rank: int) -> Any:
        weights = None if layout == "rank" else sent[rank].topk_weights
        return uc.moe_combine(sent[rank].x, sent[rank].handle, weights=weights)

    return work.timed(call, work.combined(layout, weighted=True))


def backward(work: Work) -> None:
    """Of a weighted combine on one rank, called eagerly."""
    sent, grad = work.dispatch(0, "expert"), torch.randn_like(work.x[0])
    y, weights = sent.x.requires_grad_(), sent.topk_weights.requires_grad_()
    out = uc.moe_combine(y, sent.handle, weights=weights)

    def gradients() -> Any:
        return torch.autograd.grad(out, (y, weights), grad, retain_graph=True)

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    gradients()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    start.record()
    for _ in range(10):
        gradients()
    end.record()
    end.synchronize()
    peak, (grad_y, grad_weights) = torch.cuda.max_memory_allocated() - before, gradients()
    spread = grad[work.ids[0].flatten().argsort(stable=True) // work.model.top_k].float()
    torch.testing.assert_close(grad_y, (spread * weights).bfloat16())
    torch.testing.assert_close(grad_weights, (spread * y).sum(1, True), rtol=1e-3, atol=1e-2)
    forward, microseconds = combine(work, "expert"), start.elapsed_time(end) * 100
    print(
        f"one rank, 4096 tokens: weighted combine {forward:.0f}, backward {microseconds:.0f} "
        f"({microseconds / forward:.1f}x), {peak >> 20} MiB for results of {grad_y.nbytes >> 20}"
    )
