"""What a MoE call costs around its kernel: starting it, its SMs while it waits, and host time."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from moe_work import DEEPSEEK, Work

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu


def main() -> None:
    started()
    gemm_beside_a_waiting_dispatch()
    host_time_and_launches()  # last, as every launch is slower once the profiler has run


def started() -> None:
    with OneGpu(4) as ranks:
        work = Work(ranks, 1)

        def layer(rank: int) -> Any:
            sent = _start_dispatch(work, rank).wait()
            return uc.start(uc.moe_combine, work.experts(sent.x), sent.handle).wait()

        direct, through_start = work.layer("rank"), work.timed(layer, work.combined("rank"))
        ratio = through_start / direct
        print(f"W=4, one token: direct {direct:.1f}, started {through_start:.1f}, {ratio:.2f}x")


def _start_dispatch(work: Work, rank: int) -> Any:
    arguments = work.x[rank], work.ids[rank], work.weights[rank], work.model.experts, "rank"
    options = {"max_tokens": work.tokens, "zero_fill": False, "group": work.ranks.groups[rank]}
    return uc.start(uc.moe_dispatch, *arguments, **options)


def host_time_and_launches() -> None:
    """With one rank, as threads would share the interpreter."""
    with OneGpu(1) as alone:
        work = Work(alone, 8)
        x, ids, weights, group = work.x[0], work.ids[0], work.weights[0], alone.groups[0]

        def dispatch() -> uc.Dispatched:
            return uc.moe_dispatch(
                x,
                ids,
                weights,
                DEEPSEEK.experts,
                "rank",
                max_tokens=8,
                zero_fill=False,
                group=group,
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

        start = functools.partial(_start_dispatch, work)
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
