"""How long an eager fused matmul keeps the host, in Llama-8B's MLP.

The ranks share one GPU, but run the schedule that NVLink gets.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from sweep import prepare
from sweep_cases import LLAMAS, gather_matmul, matmul_scatter

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu
from unicomm_cuda._topology import Topology

_BATCH = 4  # which leaves the launch queue far from full

#: What becomes of the two operands. Under autocast the weight is float32.
_OPERANDS: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "plain": lambda a, b: (a, b),
    "gradient": lambda a, b: (a.detach().requires_grad_(), b.detach().requires_grad_()),
    "autocast": lambda a, b: (a.detach().requires_grad_(), b.float().requires_grad_()),
    "strided": lambda a, b: (a, b.T.contiguous().T),
    "FP8": lambda a, b: (uc.fp8_quantize(a), uc.fp8_quantize(b)),
}


def host_time() -> None:
    for size, tokens in ((2, 64), (8, 8192)):
        with OneGpu(size) as ranks:
            as_on_nvlink(ranks)
            host_times(ranks, tokens)


def host_times(ranks: OneGpu, tokens: int) -> None:
    for make in (gather_matmul, matmul_scatter):
        work = make(ranks, tokens, LLAMAS[0])
        expected = work.dense(*work.operands)
        unfused = _microseconds(ranks, work.forms["unfused"], work.operands, expected)
        print(f"W={ranks.size}, {tokens} tokens, {make.__name__}: unfused {unfused:.0f}", end="")
        for kind, change in _OPERANDS.items():
            operands = [*zip(*map(change, *work.operands), strict=True)]
            with torch.autocast("cuda", torch.bfloat16, enabled=kind == "autocast"):
                took = _microseconds(ranks, work.forms["unicomm"], operands, expected)
            print(f", {kind} {took:.0f}", end="", flush=True)
        print()


def as_on_nvlink(ranks: OneGpu) -> None:
    def describe(rank: int) -> None:
        arena = ranks.groups[rank]._owner.planner.connections["cuda"][0]
        arena.topology = Topology(has_own_gpus=True)
        arena.overlap_areas()

    ranks.each(lambda rank: ranks.groups[rank].configure(backends=["cuda"]))
    prepare(ranks)
    ranks.each(describe)


def _microseconds(ranks: OneGpu, form: Callable[..., Any], operands: Any, expected: Any) -> float:
    """One thread queues each rank's batch in turn, so nothing may wait for the device."""
    arguments = [*zip(ranks.groups, *operands, strict=True)]
    ranks.capture(lambda rank: form(*arguments[rank]))  # which loads the kernels
    times, results = [], {}
    for _ in range(4):
        for rank, stream in enumerate(ranks.streams):
            with torch.cuda.stream(stream):
                start = time.perf_counter()
                for _ in range(_BATCH):
                    results[rank] = form(*arguments[rank])
                times.append((time.perf_counter() - start) * 1e6 / _BATCH)
        torch.cuda.synchronize()
        ranks.check()
    for result, right in zip(results.values(), expected, strict=True):
        assert (result - right).norm() < 0.05 * right.norm()
    return statistics.median(times[ranks.size :])
