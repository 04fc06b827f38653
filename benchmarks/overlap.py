"""The schedule of the fused matmuls at Llama's sizes, with 8,192 tokens and absent peers.

One GPU cannot hold a slow link or spare SMs for other ranks. So one rank runs the cuda backend's
own schedule, with its peers' areas in pinned host memory across PCIe. Its barriers are real, but
have nobody to wait for. With the areas on the GPU, it runs the schedule that NVLink gets.
"""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from decode_ops import timed

from unicomm._registry.frameworks import framework_of
from unicomm._tools.one_gpu import OneGpu
from unicomm_cuda import _overlap
from unicomm_cuda._layout import LINE_BYTES, OVERLAP_BYTES
from unicomm_cuda._topology import Topology

TOKENS, RANK, CALLS, ROUNDS = 8192, 1, 2, 3
LINKS = {"PCIe": Topology(True, "PCIe"), "NVLink": Topology(True)}


class Layer(NamedTuple):
    name: str
    ranks: int
    hidden: int
    #: Of all ranks together: the N of the gather, and the K of the scatter.
    columns: int
    inner: int


LAYERS = {
    Layer("70B MLP", 4, 8192, 2 * 28672, 28672): ["PCIe", "NVLink"],
    Layer("70B MLP", 8, 8192, 2 * 28672, 28672): ["PCIe", "NVLink"],
    Layer("70B attention", 8, 8192, 10240, 8192): ["NVLink"],
    Layer("8B MLP", 8, 4096, 2 * 14336, 14336): ["NVLink"],
    Layer("8B attention", 8, 4096, 6144, 4096): ["NVLink"],
}


class AbsentPeers:
    def __init__(self, alone: OneGpu, link: str) -> None:
        assert alone.blocks
        self.alone, self._planner = alone, alone.groups[0]._owner.planner
        self._arena = copy.copy(self._planner.connections["cuda"][0])
        self._arena.topology = LINKS[link]
        place = {"pin_memory": True} if link == "PCIe" else {"device": "cuda"}
        self.areas = [
            torch.empty(OVERLAP_BYTES // 2, dtype=torch.bfloat16, **place) for _ in range(8)
        ]
        self.areas[RANK] = self.areas[RANK].cuda()
        self._arena.overlap_areas = lambda: [area.data_ptr() for area in self.areas]

    def step(self, op: str, ranks: int, source: Any, target: Any, **params: int) -> Any:
        framework = framework_of(source)
        specs = [framework.spec(source)], [framework.spec(target)]
        call = replace(self._planner.call(op, *specs, params, framework), rank=RANK, size=ranks)
        return getattr(_overlap, op)(call, self._arena)

    def report(self, op: str, forms: dict[str, tuple[Callable[[], Any], Any]]) -> None:
        # The forms take turns, as the link's rate and the GPU's clock drift.
        rounds = [[self._time(*form) for form in forms.values()] for _ in range(ROUNDS)]
        times = dict(zip(forms, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        parts = times["transfer"], times["GEMM"]
        hidden = (min(times["unfused"], sum(parts)) - times["fused"]) / min(parts)
        cells = ", ".join(f"{name} {value:.0f}" for name, value in times.items())
        print(f"  {op}: {cells}; {hidden:.0%} of the shorter is hidden", flush=True)

    def _time(self, call: Callable[[], Any], expected: Any) -> float:
        return timed(self.alone, lambda rank: call(), [expected], 0.02, CALLS)


def main() -> None:
    with OneGpu(1) as alone:
        for link in LINKS:
            peers = AbsentPeers(alone, link)
            for layer in (layer for layer, links in LAYERS.items() if link in links):
                print(f"{layer.name}, W={layer.ranks}, the schedule for {link}")
                _gather(peers, layer)
                _scatter(peers, layer)


def _gather(peers: AbsentPeers, layer: Layer) -> None:
    whole, columns = _random(TOKENS, layer.hidden), layer.columns // layer.ranks
    shards, weight = whole.chunk(layer.ranks), _random(layer.hidden, columns)
    for area, shard in zip(peers.areas, shards, strict=False):
        area[: shard.numel()].copy_(shard.flatten())
    gathered, expected = torch.empty_like(whole), whole @ weight
    product = torch.empty_like(expected)
    gather = peers.step("gather_ahead", layer.ranks, shards[RANK], gathered, columns=columns)

    def transfer() -> Any:
        gather([shards[RANK], lambda rows: None], [gathered])
        return gathered

    def fused() -> Any:
        def multiply(rows: slice) -> None:
            torch.mm(gathered[rows], weight, out=product[rows])

        gather([shards[RANK], multiply], [gathered])
        return product

    forms = {
        "transfer": (transfer, whole),
        "GEMM": (lambda: torch.mm(whole, weight, out=product), expected),
        "unfused": (lambda: torch.mm(transfer(), weight, out=product), expected),
        "fused": (fused, expected),
    }
    peers.report("all_gather_matmul", forms)


def _scatter(peers: AbsentPeers, layer: Layer) -> None:
    inner = layer.inner // layer.ranks
    a, weight = _random(TOKENS, inner), _random(inner, layer.hidden)
    expected = a @ weight
    shares = expected.chunk(layer.ranks)
    product, out = expected.clone(), torch.empty_like(shares[RANK])
    scatter = peers.step("scatter_behind", layer.ranks, product, out, inner=inner)

    def slot(owner: int, sender: int) -> Any:
        room = OVERLAP_BYTES // (layer.ranks - 1) // LINE_BYTES * LINE_BYTES // 2
        return peers.areas[owner][(sender - (sender > owner)) * room :][: out.numel()].view_as(out)

    others = [peer for peer in range(layer.ranks) if peer != RANK]
    pushed = [slot(RANK, peer).copy_(_random(*out.shape)).float() for peer in others]
    total = shares[RANK] + sum(pushed)

    def run(multiply: Callable[[slice], Any]) -> Any:
        scatter([product, multiply], [out])
        return out

    def unfused() -> Any:
        torch.mm(a, weight, out=product)
        return run(lambda rows: None)

    forms = {
        "transfer": (lambda: run(lambda rows: None), total),
        "GEMM": (lambda: torch.mm(a, weight, out=product), expected),
        "unfused": (unfused, total),
        "fused": (lambda: run(lambda rows: torch.mm(a[rows], weight, out=product[rows])), total),
    }
    peers.report("matmul_reduce_scatter", forms)
    for peer in others:
        torch.testing.assert_close(slot(peer, RANK).cuda(), shares[peer], rtol=0.02, atol=0.02)


def _random(*shape: int) -> Any:
    return (torch.randn(shape, device="cuda") / 8).bfloat16()
