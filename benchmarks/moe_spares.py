"""What spare experts gain on 8 GPUs, worked out on one: `python benchmarks/moe_spares.py [FILE]`.

Idle ranks' SMs would absorb the skew, so each rank's work is timed alone: a step of `moe_mlp` on
the tokens that reach its own experts, and another on those that reach its spares. Its lent or
borrowed weights count three times at NVLink's rate, as if no GEMM hid them. FILE is from
moe_routing.py.
"""

from __future__ import annotations

import statistics
import sys
from functools import partial
from typing import Any

import moe_routing
import numpy as np
import torch
from moe_mlp import SHAPES, TOKENS, TOP_K, Operands, milliseconds, plain_torch, verify

import unicomm as uc
from unicomm._ops.moe.mlp_passes import SLACK
from unicomm._registry.frameworks import framework_of, kernels_for
from unicomm._tools.one_gpu import OneGpu
from unicomm.plugin import Buckets, Device

RANKS, LINK_BYTES_PER_MS = 8, 370e6
WIDTH, INNER, _ = SHAPES["DeepSeek"]


def planned(ids: Any, experts: int, spares: int, slack: int) -> tuple[Any, Any]:
    """unicomm's plan for all ranks' ids: each slot's server, and the expert of each spare."""
    if not spares:
        return ids, np.empty((RANKS, 0), int)
    kernels, parts = kernels_for(framework_of(ids), Device("cpu")), np.split(np.int32(ids), RANKS)
    counts = np.stack([np.bincount(part.ravel(), minlength=experts) for part in parts])
    loans, servers = np.empty((3, RANKS, spares), np.int64), [*map(np.empty_like, parts)]
    for rank, part in enumerate(parts):
        position, order = np.empty_like(part), np.empty(part.size, np.int32)
        kernels.sort_ids(part, Buckets(0, 1, experts), counts[rank], order, position, None)
        kernels.plan_loans(counts, rank, slack, loans)
        kernels.assign_slots(part, position, loans, experts // RANKS, servers[rank])
    return np.concatenate(servers), loans[0]


def balance(routing: dict[str, Any]) -> None:
    for text, layers in routing.items():
        means = []
        for spares in (0, 1, 2, 4):
            servers = (planned(ids, moe_routing.EXPERTS, spares, 0)[0] for ids in layers)
            count = moe_routing.EXPERTS + RANKS * spares
            means.append(statistics.mean(moe_routing.imbalance(s, count, RANKS) for s in servers))
        print(f"{text}: busiest over mean, S = 0, 1, 2, 4: {', '.join(f'{m:.3f}' for m in means)}")


def step_alone(servers: Any, first: int, count: int, spares: int, group: uc.Group) -> float:
    """Milliseconds for the slots of `count` experts from `first` on."""
    ids = torch.from_numpy(servers).cuda().long() - first
    here = (ids >= 0) & (ids < count)
    operands = Operands.random(ids.where(here, -1)[here.any(1)], WIDTH, INNER, count)
    layer = partial(uc.moe_mlp, spare_experts=spares, group=group)
    with torch.no_grad():
        x, ids, weights = (tensor[:256] for tensor in operands[:3])
        expected = plain_torch(x, ids.clamp(min=0), weights * (ids >= 0), *operands[3:])
        verify([layer(*operands)[:256]], [expected])
    return milliseconds(partial(operands.step, layer), 1)


def slowest_rank(ids: Any, experts: int, spares: int, group: uc.Group) -> float:
    local, (servers, lent) = experts // RANKS, planned(ids, experts, spares, SLACK)
    transfer = 3 * (3 * WIDTH * INNER * torch.bfloat16.itemsize) / LINK_BYTES_PER_MS
    loads, times = np.bincount(servers.ravel() // (local + spares)), []
    for rank in range(RANKS):
        busy, given = int((lent[rank] >= 0).sum()), int((lent // local == rank).sum())
        if not (busy or given or rank == loads.argmax()):
            continue
        first = rank * (local + spares)
        time = step_alone(servers, first, local, spares, group) + transfer * max(busy, given)
        times.append(time + (step_alone(servers, first + local, busy, 0, group) if busy else 0))
    return max(times)


def main(file: str | None = None) -> None:
    routing = moe_routing.routing(file)
    balance(routing)
    torch.manual_seed(0)
    cases = {}
    for text, layers in routing.items():
        ids = moe_routing.typical_layer(layers, RANKS)
        cases[text] = ids[torch.randint(len(ids), [RANKS * TOKENS])], moe_routing.EXPERTS, [1]
    for name, power, choices in (("even", 0.0, [1]), ("skewed", -1.0, [4])):
        odds = (torch.arange(1, 257, device="cuda").float() ** power).expand(RANKS * TOKENS, -1)
        cases[name] = odds.multinomial(TOP_K).cpu().numpy(), 256, choices
    with OneGpu(1) as rank:
        for name, (ids, experts, choices) in cases.items():
            plain, *others = (slowest_rank(ids, experts, s, rank.groups[0]) for s in (0, *choices))
            cells = (
                f"S = {s} {t:.1f} ({plain / t:.2f}x)" for s, t in zip(choices, others, strict=True)
            )
            uneven = moe_routing.imbalance(ids, experts, RANKS)
            print(f"{name} ({uneven:.2f}): {plain:.1f} ms, {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
