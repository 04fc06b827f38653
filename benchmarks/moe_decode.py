"""MoE at decode sizes beside TensorRT-LLM's all-to-all, and what a call costs around it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from decode_ops import timed
from moe_trtllm import AllToAll
from moe_work import EXPERTS, TOP_K, Work

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu

_CALLS = 50


def main() -> None:
    gemm_beside_a_waiting_dispatch()
    ratios: dict[str, list[float]] = {"uniform": [], "skewed": []}
    for size in (4, 8):
        with OneGpu(size) as ranks:
            for routing, found in ratios.items():
                for tokens in (1, 8, 32, 64):
                    work = Work(ranks, tokens, routing == "skewed")
                    us, plain, overlapped = ours(work), theirs(work, False), theirs(work, True)
                    found.append(min(plain, overlapped) / us)
                    print(
                        f"W={size} {tokens:2} tokens, {routing}: unicomm {us:.1f}, TensorRT-LLM "
                        f"{plain:.1f}, with dependent launch {overlapped:.1f}, {found[-1]:.2f}x"
                    )
    for routing, found in ratios.items():
        print(f"{routing}: {statistics.geometric_mean(found):.2f}x, and {min(found):.2f}x at worst")
    host_time_and_launches()  # last, as every launch is slower once the profiler has run


def ours(work: Work) -> float:
    def layer(rank: int) -> Any:
        dispatched = work.dispatch(rank, "rank")
        return uc.moe_combine(dispatched.x, dispatched.handle)

    return timed(work.ranks, layer, work.combined("rank"), 0.01, _CALLS)


def theirs(work: Work, overlap: bool) -> float:
    peer = AllToAll(work.x, TOP_K, EXPERTS, overlap)
    outs = [torch.empty_like(x) for x in work.x]

    def layer(rank: int) -> Any:
        rows = peer.dispatch(rank, work.x[rank], work.ids[rank], work.weights[rank])
        return peer.combine(rank, rows, outs[rank])

    # Loading a kernel waits for the device, so it must not happen beside a spinning rank.
    alone = AllToAll(work.x[:1], TOP_K, EXPERTS, overlap)
    alone.combine(0, alone.dispatch(0, work.x[0], work.ids[0], work.weights[0]), outs[0])
    return timed(work.ranks, layer, work.combined("rank"), 0.01, _CALLS)


def host_time_and_launches() -> None:
    """With one rank, as threads would share the interpreter."""
    with OneGpu(1) as alone:
        work = Work(alone, 8)
        x, ids, weights, group = work.x[0], work.ids[0], work.weights[0], alone.groups[0]

        def dispatch() -> uc.Dispatched:
            return uc.moe_dispatch(
                x, ids, weights, EXPERTS, "rank", max_tokens=8, zero_fill=False, group=group
            )

        sent = dispatch()

        def combine() -> Any:
            return uc.moe_combine(sent.x, sent.handle)

        torch.testing.assert_close(combine(), x)
        times = {call: _host_microseconds(call) for call in (dispatch, combine)}
        for call, microseconds in times.items():
            print(f"{call.__name__}: {microseconds:.1f} of host time, {_launches(call)} launches")


def _host_microseconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        times.append((time.perf_counter() - start) / 200 * 1e6)
    return statistics.median(times)


def _launches(call: Callable[[], Any]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    on_device = (event for event in profile.events() if event.device_type.name == "CUDA")
    return sum(not event.name.startswith("unicomm.") for event in on_device)


def gemm_beside_a_waiting_dispatch() -> None:
    a, b, product = (torch.randn(8192, 8192, device="cuda").bfloat16() for _ in range(3))

    def gemm_microseconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(10):
            torch.mm(a, b, out=product)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 100

    with OneGpu(2) as ranks:
        work, alone, beside = Work(ranks, 128), [], []

        def start(r: int) -> Any:
            tensors, group = (work.x[r], work.ids[r], work.weights[r]), ranks.groups[r]
            return uc.start(uc.moe_dispatch, *tensors, EXPERTS, "rank", max_tokens=128, group=group)

        ranks.each(lambda rank: start(rank).wait())
        for _ in range(5):
            alone.append(gemm_microseconds())
            early = start(0)
            beside.append(gemm_microseconds())
            if early.done():
                raise SystemExit("the dispatch did not wait for its peer")
            start(1).wait()
            rows = work.rows(0, "rank")
            torch.testing.assert_close(early.wait().x[: len(rows)], rows)
        ratio = statistics.median(beside) / statistics.median(alone)
        print(f"a GEMM beside a started dispatch that waits: {ratio:.2f}x as long")
