"""One rank's cross-entropy, beside torch's: `python benchmarks/cross_entropy.py`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from moe_mlp import milliseconds, verify

from unicomm_torch.nn import vocab_parallel_cross_entropy

SHAPES = [(8192, 32064), (8192, 25129), (2048, 151936), (512, 32064), (16, 32064)]


def in_float32(logits: Any, target: Any) -> Any:
    return torch.nn.functional.cross_entropy(logits.float(), target, reduction="none")


def step(loss_of: Callable[..., Any], logits: Any, target: Any) -> list[Any]:
    loss = loss_of(logits, target)
    return [loss.detach(), *torch.autograd.grad(loss.mean(), logits)]


def compare(tokens: int, vocabulary: int) -> None:
    logits = torch.randn(tokens, vocabulary, dtype=torch.bfloat16, device="cuda").requires_grad_()
    target = torch.randint(vocabulary, [tokens], device="cuda")
    verify(step(vocab_parallel_cross_entropy, logits, target), step(in_float32, logits, target))
    for name, loss_of in {"torch": in_float32, "unicomm": vocab_parallel_cross_entropy}.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        took = 1000 * milliseconds(partial(step, loss_of, logits, target), 10)
        peak = (torch.cuda.max_memory_allocated() - before) / logits.nbytes
        print(f"{tokens} x {vocabulary}, {name}: {took:.0f} us, peak {peak:.3f} times the logits")


def main() -> None:
    for shape in SHAPES:
        compare(*shape)


if __name__ == "__main__":
    main()
