"""The CPU time of calls whose token count is new: `unicomm run -n 1 benchmarks/new_shapes.py`.

A serving engine makes such calls without end, and each needs a plan. One rank never waits, so all
of the time is unicomm's own, with that of Python's garbage collector.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from sizes import IS_TINY

import unicomm as uc

CALLS = 5 if IS_TINY else 5000


def timed(seconds: list[float], op: Callable[..., Any], *args: Any) -> Any:
    start = time.thread_time()
    result = op(*args)
    seconds.append(time.thread_time() - start)
    return result


def experts(seconds: list[float], x: Any) -> Any:
    ids, weights = torch.zeros(len(x), 1, dtype=torch.int64), torch.ones(len(x), 1)
    d = timed(seconds, uc.moe_dispatch, x, ids, weights, 1)
    return timed(seconds, uc.moe_combine, d.x, d.handle)


def measure(name: str, step: Callable[[list[float], Any], Any], repeats: int) -> None:
    tokens, seconds = torch.randn(CALLS + 1, 4), []
    with uc.init():
        step([], tokens)  # it loads the framework's adapter and connects
        for count in range(1, CALLS + 1):
            for _ in range(repeats):
                assert torch.equal(step(seconds, tokens[:count]), tokens[:count])
    median, longest = statistics.median(seconds) * 1e6, max(seconds) * 1e6
    print(f"{name}, each count {repeats}x: median {median:.0f} us, longest {longest:.0f} us")


if __name__ == "__main__":
    for repeats in (1, 3):
        measure("all_reduce", lambda seconds, x: timed(seconds, uc.all_reduce, x), repeats)
        measure("all_gather", lambda seconds, x: timed(seconds, uc.all_gather, x), repeats)
        measure("moe_dispatch and moe_combine", experts, repeats)
