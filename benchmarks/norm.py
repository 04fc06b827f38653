"""`all_reduce_rmsnorm`, beside TensorRT-LLM's kernels and its unfused form."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from cross_entropy import times_and_memory
from decode_ops import SIZES, randoms, summary
from moe_mlp import verify
from torch.nn.functional import rms_norm

import unicomm as uc
from unicomm._tools.bench.gpu_libraries import PeerLibraries
from unicomm._tools.one_gpu import OneGpu

TOKENS = (1, 8, 32, 128, 512, 2048)
WIDTHS = (2880, 7168)
EPS = 1e-6


class Case:
    def __init__(self, ranks: OneGpu, tokens: int, width: int) -> None:
        self.ranks, self.calls = ranks, min(max(2048 // tokens, 6), 60)
        self.x, self.residual, self.h = (randoms(ranks, tokens, width) for _ in range(3))
        self.weight, total = randoms(ranks, width), sum(part.float() for part in self.x)
        self.expected = [
            rms_norm(total + residual, [width], weight.float(), EPS)
            for residual, weight in zip(self.residual, self.weight, strict=True)
        ]

    def fused(self, quant: str | None = None) -> float:
        latest: dict[int, Any] = {}

        def call(r: int) -> Any:
            operands, group = (self.x[r], self.residual[r], self.weight[r]), self.ranks.groups[r]
            latest[r] = uc.all_reduce_rmsnorm(*operands, eps=EPS, quant=quant, group=group)[0]
            return latest[r].data if quant else latest[r]

        return self._time(call, (lambda rank: latest[rank].scales) if quant else None)

    def unfused(self) -> float:
        def after(r: int, total: Any) -> Any:
            return rms_norm(total + self.residual[r], total.shape[1:], self.weight[r], EPS)

        after(0, self.x[0])  # loading these kernels later would wait for a rank that waits
        return self._time(lambda r: after(r, uc.all_reduce(self.x[r], group=self.ranks.groups[r])))

    def trtllm(self, peers: PeerLibraries) -> float:
        operands = [*zip(self.residual, self.weight, self.h, strict=True)]
        return min(map(self._time, peers.trtllm(self.x, [*map(torch.clone, self.x)], operands)))

    def trtllm_fp8(self, peers: PeerLibraries) -> float:
        (tokens, width), data = self.x[0].shape, [part.to(torch.uint8) for part in self.x]
        # It packs the exponents of four blocks, with the tokens next to each other.
        exponents = [part.new_empty(width // 512, tokens, 4) for part in data]
        operands = [*zip(self.residual, self.weight, self.h, exponents, strict=True)]

        def scales(rank: int) -> Any:
            return torch.exp2(exponents[rank].transpose(0, 1).flatten(1) - 127.0)

        return min(self._time(form, scales) for form in peers.trtllm(self.x, data, operands))

    def _time(
        self, call: Callable[[int], Any], scales: Callable[[int], Any] | None = None
    ) -> float:
        """With `scales`, the call returns E4M3 bytes."""
        results: dict[int, Any] = {}
        microseconds = self.ranks.microseconds(
            lambda rank: results.update({rank: call(rank)}),
            lambda: [result.fill_(0x7F if scales else torch.nan) for result in results.values()],
            self.calls,
        )
        for rank, found in results.items():
            values = found.view(torch.float8_e4m3fn) if scales else found
            values = values.float() * (scales(rank).repeat_interleave(128, 1) if scales else 1)
            tolerance = 0.1 if scales else 0.05
            if not torch.allclose(values, self.expected[rank], rtol=tolerance, atol=0.05):
                raise SystemExit(f"a wrong result on rank {rank}")
        return microseconds


def forward() -> None:
    ratios: dict[str, list[float]] = {"TensorRT-LLM": [], "unfused": []}
    for size in SIZES:
        with OneGpu(size) as ranks:
            peers = PeerLibraries(size, ranks.blocks)
            for shape in ((tokens, width) for width in WIDTHS for tokens in TOKENS):
                case = Case(ranks, *shape)
                ours, others = case.fused(), (case.trtllm(peers), case.unfused())
                for found, theirs in zip(ratios.values(), others, strict=True):
                    found.append(theirs / ours)
                cells = ", ".join(map("{} {:.1f}".format, ratios, others))
                print(f"W={size} {shape}: {ours:.1f}, {cells}", flush=True)
    for name, found in ratios.items():
        print(f"beside {name}: {summary(found)}")


def forward_fp8() -> None:
    ratios = []
    for size in SIZES:
        with OneGpu(size) as ranks:
            peers = PeerLibraries(size, ranks.blocks)
            for tokens in TOKENS:
                case = Case(ranks, tokens, 4096)
                ours, theirs = case.fused("fp8_pow2"), case.trtllm_fp8(peers)
                ratios.append(theirs / ours)
                print(
                    f"W={size} {tokens} x 4096: {ours:.1f}, TensorRT-LLM {theirs:.1f}", flush=True
                )
    print(summary(ratios))


def backward() -> None:
    """Eager calls on one rank, as the all-reduce is the same in both forms."""
    with OneGpu(1) as alone:
        for shape in ((8192, 4096), (8192, 7168), (16, 4096)):
            _backward(alone, *shape)


def _backward(alone: OneGpu, tokens: int, width: int) -> None:
    x, residual, *grads = (randoms(alone, tokens, width)[0] for _ in range(4))
    leaves = [tensor.requires_grad_() for tensor in (x, residual, randoms(alone, width)[0])]
    h = uc.all_reduce(x, group=alone.groups[0]) + residual
    forms = {
        "fused": uc.all_reduce_rmsnorm(*leaves, eps=EPS, group=alone.groups[0]),
        "unfused": (rms_norm(h, [width], leaves[2], EPS), h),
    }
    steps = {
        name: partial(torch.autograd.grad, results, leaves, grads, retain_graph=True)
        for name, results in forms.items()
    }
    verify(steps["fused"](), steps["unfused"]())
    for name, step in steps.items():
        print(f"{tokens} x {width}, {name}: {times_and_memory(step)}", flush=True)
