"""One rank's cross-entropy, beside torch's: `python benchmarks/cross_entropy.py`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from moe_mlp import milliseconds, verify

from unicomm_torch.nn import vocab_parallel_cross_entropy

SHAPES = [(8192, 32064), (8192, 25129), (16, 32064)]
_HEAD_START_CYCLES = 100_000_000


def in_float32(logits: Any, target: Any) -> Any:
    return torch.nn.functional.cross_entropy(logits.float(), target, reduction="none")


def step(loss_of: Callable[..., Any], logits: Any, target: Any) -> list[Any]:
    loss = loss_of(logits, target)
    return [loss.detach(), *torch.autograd.grad(loss.mean(), logits)]


def times_and_memory(call: Callable[[], Any]) -> str:
    """Of eager calls back to back, and of calls that were all queued before the first began."""
    torch.cuda.reset_peak_memory_stats()
    before, eager = torch.cuda.memory_allocated(), 1000 * milliseconds(call, 30)
    peak = (torch.cuda.max_memory_allocated() - before) / 2**20
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    for _ in range(10):
        call()
    end.record()
    end.synchronize()
    return f"{eager:.0f} us, {100 * start.elapsed_time(end):.0f} on the device, peak {peak:.1f} MiB"


def compare(tokens: int, vocabulary: int) -> None:
    logits = torch.randn(tokens, vocabulary, dtype=torch.bfloat16, device="cuda").requires_grad_()
    target = torch.randint(vocabulary, [tokens], device="cuda")
    verify(step(vocab_parallel_cross_entropy, logits, target), step(in_float32, logits, target))
    for name, loss_of in {"torch": in_float32, "unicomm": vocab_parallel_cross_entropy}.items():
        figures = times_and_memory(partial(step, loss_of, logits, target))
        print(f"{tokens} x {vocabulary} ({logits.nbytes / 2**20:.1f} MiB), {name}: {figures}")


def main() -> None:
    for shape in SHAPES:
        compare(*shape)


if __name__ == "__main__":
    main()
