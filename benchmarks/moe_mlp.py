"""One rank's share of an MoE layer, beside plain torch: `python benchmarks/moe_mlp.py`."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu

TOKENS, TOP_K = 4096, 8
#: H, I and L.
SHAPES = {"Qwen3, 16": (2048, 768, 16), "Qwen3, 64": (2048, 768, 64), "DeepSeek": (7168, 2048, 32)}


class Operands(NamedTuple):
    x: Any
    ids: Any
    weights: Any
    gate_up: Any
    down: Any

    @staticmethod
    def random(ids: Any, width: int, inner: int, local: int) -> Operands:
        def floats(*shape: int, scale: float = 1) -> Any:
            tensor = torch.empty(shape, dtype=torch.bfloat16, device=ids.device)
            return tensor.normal_(0, scale).requires_grad_()

        weights = torch.rand(ids.shape, device=ids.device, requires_grad=True)
        gate_up = floats(local, 2 * inner, width, scale=width**-0.5)
        down = floats(local, width, inner, scale=inner**-0.5)
        return Operands(floats(len(ids), width), ids, weights, gate_up, down)

    def step(self, layer: Callable[..., Any]) -> list[Any]:
        """The result and the gradients. The tokens stand in for the result's gradient."""
        y, leaves = layer(*self), [tensor for tensor in self if tensor.requires_grad]
        return [y.detach(), *torch.autograd.grad(y, leaves, self.x.detach())]


def plain_torch(x: Any, ids: Any, weights: Any, gate_up: Any, down: Any) -> Any:
    experts, order = ids.flatten().sort(stable=True)
    every = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    tokens = order // ids.shape[1]
    gate, up = torch._grouped_mm(x.index_select(0, tokens), gate_up.mT, offs=ends).chunk(2, 1)
    y = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, offs=ends)
    weighted = y * weights.flatten()[order, None].to(y.dtype)
    return torch.zeros_like(x).index_add(0, tokens, weighted)


def verify(found: list[Any], expected: list[Any]) -> None:
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        error = (ours - theirs).norm(dtype=torch.float32) / theirs.norm(dtype=torch.float32)
        if not error < 0.02:
            raise SystemExit(f"result {index} is wrong by {error:.3f} of its norm")


def milliseconds(call: Callable[[], Any], repeats: int) -> float:
    """Of eager calls, back to back, so the host's part counts. The median of 3 batches."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(3):
        call()
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / repeats)
    return statistics.median(times)


def memory(operands: Operands, layer: Callable[..., Any]) -> str:
    """What the forward pass keeps beside its result, and the peak of a step, in MiB."""
    before = torch.cuda.memory_allocated()
    y = layer(*operands)
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    del y
    torch.cuda.reset_peak_memory_stats()
    operands.step(layer)
    return f"kept {kept >> 20}, peak {(torch.cuda.max_memory_allocated() - before) >> 20}"


def training(name: str, group: uc.Group) -> None:
    operands = _operands(name, TOKENS)
    layers = {
        "plain torch": plain_torch,
        "moe_mlp": partial(uc.moe_mlp, group=group),
        "with max_tokens": partial(uc.moe_mlp, max_tokens=TOKENS, group=group),
    }
    expected, times = operands.step(plain_torch), []
    for label, layer in layers.items():
        verify(operands.step(layer), expected)
        times.append(milliseconds(partial(operands.step, layer), 5))
        ratio = f"{times[0] / times[-1]:.2f}x"
        print(f"{name}, {label}: {times[-1]:.2f} ms, {ratio}; {memory(operands, layer)}")


def training_in_a_graph(name: str, rank: OneGpu) -> None:
    operands, layer = (
        _operands(name, TOKENS),
        partial(uc.moe_mlp, max_tokens=TOKENS, group=rank.groups[0]),
    )
    results: dict[object, list[Any]] = {}

    def timed(layer: Callable[..., Any]) -> float:
        return rank.microseconds(
            lambda _: results.update({layer: operands.step(layer)}),
            lambda: [result.fill_(torch.nan) for result in results[layer]],
            calls=1,
        )

    theirs, ours = timed(plain_torch), timed(layer)
    verify(results[layer], results[plain_torch])
    print(f"{name}, in a graph: {theirs / 1e3:.2f} ms and {ours / 1e3:.2f}, {theirs / ours:.2f}x")


@torch.no_grad()
def decode(name: str, rank: OneGpu) -> None:
    x, ids, _, gate_up, down = operands = _operands(name, 16)
    ends = ids.flatten().bincount(minlength=len(down)).cumsum(0).int()
    rows, active = (x.new_ones(ids.numel(), matrices.shape[2]) for matrices in (gate_up, down))
    results = {}

    def layer(_: int) -> None:
        results["y"] = uc.moe_mlp(*operands, max_tokens=len(x), group=rank.groups[0])

    def gemms(_: int) -> None:
        torch._grouped_mm(rows, gate_up.mT, offs=ends)
        torch._grouped_mm(active, down.mT, offs=ends)

    ours = rank.microseconds(layer, lambda: results["y"].fill_(torch.nan), 10)
    verify([results["y"]], [plain_torch(*operands)])
    alone = rank.microseconds(gemms, lambda: None, 10)
    print(
        f"{name}, 16 tokens in a graph: {ours:.0f} us, GEMMs {alone:.0f}, {ours / alone - 1:+.0%}"
    )


def _operands(name: str, tokens: int) -> Operands:
    torch.manual_seed(0)
    ids = torch.rand(tokens, SHAPES[name][2], device="cuda").topk(TOP_K).indices
    return Operands.random(ids, *SHAPES[name])


def main() -> None:
    with OneGpu(1) as rank:
        for name in SHAPES:
            training(name, rank.groups[0])
            decode(name, rank)
        for name in SHAPES:
            training_in_a_graph(name, rank)


if __name__ == "__main__":
    main()
