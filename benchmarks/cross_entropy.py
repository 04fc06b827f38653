"""One rank's cross-entropy, beside torch's: `python benchmarks/cross_entropy.py`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from moe_mlp import milliseconds, verify

from unicomm_torch.nn import vocab_parallel_cross_entropy

TOKENS, VOCABULARY = 8192, 32064


def in_float32(logits: Any, target: Any) -> Any:
    return torch.nn.functional.cross_entropy(logits.float(), target, reduction="none")


def step(loss_of: Callable[..., Any], logits: Any, target: Any) -> list[Any]:
    loss = loss_of(logits, target)
    return [loss.detach(), *torch.autograd.grad(loss.mean(), logits)]


def main() -> None:
    logits = torch.randn(TOKENS, VOCABULARY, dtype=torch.bfloat16, device="cuda").requires_grad_()
    target = torch.randint(VOCABULARY, [TOKENS], device="cuda")
    verify(step(vocab_parallel_cross_entropy, logits, target), step(in_float32, logits, target))
    for name, loss_of in {"torch": in_float32, "unicomm": vocab_parallel_cross_entropy}.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        took = milliseconds(partial(step, loss_of, logits, target), 10)
        peak = (torch.cuda.max_memory_allocated() - before) / logits.nbytes
        print(f"{name}: {1000 * took:.0f} us with backward, peak {peak:.3f} times the logits")


if __name__ == "__main__":
    main()
