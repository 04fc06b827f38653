"""The fused matmuls at Llama-70B's MLP shapes, with the peers across PCIe.

One GPU cannot hold a slow link or spare SMs for other ranks. So rank 0 runs the cuda backend's own
schedule against three absent peers, whose staging areas are pinned host memory. Its barriers are
real launches that have nobody to wait for. With the areas on the GPU instead, the transfer
is nearly free, and the gather leaves its GEMM in one piece.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from decode_ops import timed

from _unicomm_shared.gpu import driver
from unicomm._registry.frameworks import framework_of
from unicomm._tools.one_gpu import OneGpu
from unicomm_cuda import _overlap
from unicomm_cuda._layout import STAGE_AT, STAGE_TOTAL
from unicomm_cuda._topology import Topology

RANKS, ROWS, HIDDEN, INNER = 4, 2048, 8192, 28672


def main() -> None:
    with OneGpu(1) as alone:
        assert alone.blocks
        planner = alone.groups[0]._owner.planner
        arena = copy.copy(planner.connections["cuda"][0])

        def step(build: Callable[..., Any], source: Any, target: Any, **params: int) -> Any:
            framework = framework_of(source)
            specs = [framework.spec(source)], [framework.spec(target)]
            return build(replace(planner.call("", *specs, params, framework), size=RANKS), arena)

        for link in ("PCIe", "the same GPU"):
            print(f"peers across {link}")
            stages = [_random(STAGE_TOTAL // 2 // HIDDEN, HIDDEN) for _ in range(RANKS - 1)]
            stages = [stage.cpu().pin_memory() if link == "PCIe" else stage for stage in stages]
            arena.arenas = [arena.address, *(stage.data_ptr() - STAGE_AT for stage in stages)]
            arena.topology = Topology(True, link) if link == "PCIe" else Topology(False)
            _gather(alone, step, stages)
            _scatter(alone, step, arena, stages)


def _gather(alone: OneGpu, step: Any, stages: list[Any]) -> None:
    shard, weight = _random(ROWS, HIDDEN), _random(HIDDEN, 2 * INNER // RANKS)
    whole = torch.cat([shard, *(stage.cuda() for stage in stages)])
    gathered, expected = torch.empty_like(whole), whole @ weight
    product = torch.empty_like(expected)
    gather = step(_overlap.gather_ahead, shard, gathered, columns=weight.shape[1])

    def transfer(rank: int) -> Any:
        gather([shard, lambda rows: None], [gathered])
        return gathered

    def fused(rank: int) -> Any:
        gather(
            [shard, lambda rows: torch.mm(gathered[rows], weight, out=product[rows])], [gathered]
        )
        return product

    _report(
        "all_gather_matmul",
        timed(alone, transfer, [whole], 0, 5),
        timed(alone, lambda rank: torch.mm(whole, weight, out=product), [expected], 0.02, 5),
        timed(
            alone, lambda rank: torch.mm(transfer(rank), weight, out=product), [expected], 0.02, 5
        ),
        timed(alone, fused, [expected], 0.02, 5),
    )


def _scatter(alone: OneGpu, step: Any, arena: Any, stages: list[Any]) -> None:
    a, weight = _random(RANKS * ROWS, INNER // RANKS), _random(INNER // RANKS, HIDDEN)
    expected = a @ weight
    product, out = expected.clone(), torch.empty_like(expected[:ROWS])
    scatter, chunk = step(_overlap.scatter_behind, product, out), len(stages[0]) // 2 // RANKS
    # What the absent peers would have pushed: the same rows for every chunk.
    arrived = _random(RANKS, chunk, HIDDEN)
    for at in (STAGE_AT, STAGE_AT + STAGE_TOTAL // 2):
        driver.copy(arena.address + at, arrived.data_ptr(), arrived.nbytes, 0)
    total = expected[:ROWS].float() + arrived[1:].float().sum(0).repeat(ROWS // chunk, 1)

    def run(multiply: Callable[[slice], Any]) -> Any:
        scatter([product, multiply], [out])
        return out

    def unfused(rank: int) -> Any:
        torch.mm(a, weight, out=product)
        return run(lambda rows: None)

    def fused(rank: int) -> Any:
        return run(lambda rows: torch.mm(a[rows], weight, out=product[rows]))

    _report(
        "matmul_reduce_scatter",
        timed(alone, lambda rank: run(lambda rows: None), [total], 0.02, 5),
        timed(alone, lambda rank: torch.mm(a, weight, out=product), [expected], 0.02, 5),
        timed(alone, unfused, [total], 0.02, 5),
        timed(alone, fused, [total], 0.02, 5),
    )
    for peer, stage in enumerate(stages, 1):
        last = expected[(peer + 1) * ROWS - chunk : (peer + 1) * ROWS]
        torch.testing.assert_close(
            stage[RANKS * chunk :][:chunk].cuda(), last, rtol=0.02, atol=0.02
        )


def _report(op: str, transfer: float, gemm: float, unfused: float, fused: float) -> None:
    hidden = (unfused - fused) / min(transfer, gemm)
    times = f"transfer {transfer:.0f}, GEMM {gemm:.0f}, unfused {unfused:.0f}, fused {fused:.0f}"
    print(f"{op}: {times}; {hidden:.0%} of the shorter is hidden")


def _random(*shape: int) -> Any:
    return (torch.randn(shape, device="cuda") / 8).bfloat16()
