"""The all-reduce beside its peers, and the host time of a decode step's ops."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu

SIZES = (2, 4, 8)


def randoms(ranks: OneGpu, *shape: int) -> list[Any]:
    return [torch.randn(shape, device=ranks.device).bfloat16() for _ in range(ranks.size)]


def timed(
    ranks: OneGpu, call: Callable[[int], Any], expected: Any, tolerance: float, calls: int = 200
) -> float:
    """Times a call that returns its result, which must match the rank's `expected` one."""
    results: dict[int, Any] = {}
    microseconds = ranks.microseconds(
        lambda rank: results.update({rank: call(rank)}),
        lambda: [result.fill_(torch.nan) for result in results.values()],
        calls,
    )
    for rank, result in results.items():
        torch.testing.assert_close(
            result, expected[rank].to(result.dtype), rtol=tolerance, atol=tolerance
        )
    return microseconds


def summary(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x, and {min(ratios):.2f}x at worst"


def host_time() -> None:
    """Batches of 100 calls, which leave the launch queue far from full."""
    with OneGpu(2) as ranks:
        x, out, weight = randoms(ranks, 8, 4096), randoms(ranks, 8, 4096), randoms(ranks, 4096)
        partial, stats = randoms(ranks, 8, 2, 128), torch.ones(8, 2, 2, device="cuda")
        calls: dict[str, Callable[[int, uc.Group], Any]] = {
            "all_reduce, out=": lambda r, g: uc.all_reduce(x[r], out=out[r], group=g),
            "all_reduce": lambda r, g: uc.all_reduce(x[r], group=g),
            "all_gather": lambda r, g: uc.all_gather(x[r], group=g),
            "swap_batch_vocab": lambda r, g: uc.swap_batch_vocab(x[r], group=g),
            "helix_merge": lambda r, g: uc.helix_merge(partial[r], stats, group=g),
            "all_reduce_rmsnorm": lambda r, g: uc.all_reduce_rmsnorm(
                x[r], x[r], weight[r], group=g
            ),
        }
        for name, call in calls.items():
            ranks.each(lambda r, call=call: call(r, ranks.groups[r]))
            times = []
            for _ in range(15):
                for rank, group in enumerate(ranks.groups):
                    with torch.cuda.stream(ranks.streams[rank]):
                        start = time.perf_counter()
                        for _ in range(100):
                            call(rank, group)
                        times.append((time.perf_counter() - start) * 1e4)
                ranks.check()
            print(f"{name}: {statistics.median(times):.1f}")
        torch.testing.assert_close(out[0], x[0] + x[1])
