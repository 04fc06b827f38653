"""Megatron-Core's DeepEP hooks (`megatron.core.transformer.moe.fused_a2a`), on unicomm.

The work goes on the current stream, so `async_finish` and `allocate_on_comm_stream` change nothing.
"""

from __future__ import annotations

from typing import Any

import torch

import unicomm as uc
from _unicomm_shared.layers.events import wait_for
from unicomm.plugin import Tensor

__all__ = ["fused_combine", "fused_dispatch", "set_deepep_num_sms"]


def fused_dispatch(
    x: Tensor,
    token_indices: Tensor,
    token_probs: Tensor,
    num_experts: int,
    group: Any,
    previous_event: Any = None,
    async_finish: bool = False,
    allocate_on_comm_stream: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Any]:
    """Sends each of the `[T, H]` tokens once to each rank that holds one of its `[T, K]` experts.

    Returns the `[rows, H]` tokens, their int64 local experts and float32 probabilities as
    `[rows, K]`, the int64 count for each local expert on the CPU, and the handle. An expert on
    another rank is -1. The work goes on the current stream, after `previous_event`.
    """
    _wait("fused_dispatch", previous_event)
    d = uc.moe_dispatch(x, token_indices, token_probs, num_experts, "rank", group=group)
    return d.x, d.topk_ids.long(), d.topk_weights, d.tokens_per_expert.cpu(), d.handle


def fused_combine(
    x: Tensor,
    group: Any,
    handle: Any,
    previous_event: Any = None,
    async_finish: bool = False,
    allocate_on_comm_stream: bool = False,
) -> tuple[Tensor, None]:
    """Each token's unweighted sum of its rows, on the handle's group, and None for the event."""
    _wait("fused_combine", previous_event)
    return uc.moe_combine(x, handle), None


def set_deepep_num_sms(num_sms: int) -> None:
    """Megatron-Core calls this at start-up. unicomm sizes its own kernels, and ignores it."""


def _wait(op: str, event: Any) -> None:
    wait_for(op, event, (torch.Event, torch.cuda.Event), lambda event: event.wait())
