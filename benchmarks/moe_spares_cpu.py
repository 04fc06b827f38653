"""`moe_mlp` with and without a spare, on parallel ranks and a public model's routing and sizes.

    OMP_NUM_THREADS=2 unicomm run -n 8 benchmarks/moe_spares_cpu.py [FILE]

FILE is from moe_routing.py. Without it, rank 0 runs the model.
"""

from __future__ import annotations

import sys
import time
from functools import partial

import moe_routing
import numpy as np
import torch
from moe_mlp import Operands, verify
from sizes import IS_TINY

import unicomm as uc

TOKENS, WIDTH, INNER = (16, 32, 16) if IS_TINY else (512, 1024, 512)


def main(file: str | None = None) -> None:
    world = uc.init(timeout=3600)
    ids = np.zeros((3, 1024, moe_routing.TOP_K), np.int64)
    if IS_TINY:
        ids += np.arange(moe_routing.TOP_K)
    elif world.rank == 0:
        layers = moe_routing.routing(file).values()
        ids = np.stack([moe_routing.typical_layer(each, world.size) for each in layers])
    torch.manual_seed(world.rank)
    for text, table in zip(("prose", "code", "digits"), uc.broadcast(ids), strict=True):
        mine = torch.from_numpy(table)[torch.randint(len(table), [TOKENS])]
        halves = Operands.random(mine, WIDTH, INNER, moe_routing.EXPERTS // world.size)
        operands = Operands(*(t.float() if t.is_floating_point() else t for t in halves))
        steps = [partial(operands.step, partial(uc.moe_mlp, spare_experts=s)) for s in (0, 1)]
        plain, spared = (step() for step in steps)
        verify(spared[:3], plain[:3])
        verify(*([uc.all_reduce(grad) for grad in each[3:]] for each in (spared, plain)))
        times = [[_seconds(world, step) for step in steps] for _ in range(2)]
        without, with_one = map(min, zip(*times, strict=True))
        if world.rank == 0:
            uneven = moe_routing.imbalance(table, moe_routing.EXPERTS, world.size)
            figures = f"{without * 1e3:.0f} ms, with a spare {with_one * 1e3:.0f}"
            print(
                f"{text} ({uneven:.2f}): {figures}, {without / with_one:.2f} times as fast",
                flush=True,
            )


def _seconds(world: uc.Group, step: partial[object]) -> float:
    world.barrier()
    start = time.perf_counter()
    step()
    world.barrier()
    return time.perf_counter() - start


if __name__ == "__main__":
    main(*sys.argv[1:])
