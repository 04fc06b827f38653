"""PaddleNLP's DeepEP hooks (`paddlenlp.transformers.fused_a2a`), on unicomm."""

from __future__ import annotations

from typing import Any

import paddle

import unicomm as uc
from _unicomm_shared.layers.events import wait_for
from unicomm.plugin import Tensor

__all__ = ["fused_combine", "fused_dispatch"]


class _Counts(list[int]):
    """PaddleNLP's callers take the counts for a list, or in 3.0.0b4 for a tensor."""

    def tolist(self) -> list[int]:
        return [*self]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(paddle.to_tensor([*self], "int64", paddle.CPUPlace()), name)


def fused_dispatch(
    x: Tensor,
    token_indices: Tensor,
    token_probs: Tensor,
    num_experts: int,
    group: Any,
    previous_event: Any = None,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Sends each of the `[T, H]` tokens once to each rank that holds one of its `[T, K]` experts.

    Returns the `[rows, H]` tokens, their float32 `[rows, K]` probabilities, and a dict of the int64
    `[rows, K]` local `dispatched_indices`, the list `tokens_per_expert` and the `handle`.
    PaddleFleet's variant, with `fp8_dispatch`, is not covered.
    """
    _wait("fused_dispatch", previous_event)
    d = uc.moe_dispatch(x, token_indices, token_probs, num_experts, "rank", group=group)
    states = {
        "dispatched_indices": d.topk_ids.astype("int64"),
        "tokens_per_expert": _Counts(d.tokens_per_expert.tolist()),
        "handle": d.handle,
    }
    return d.x, d.topk_weights, states


def fused_combine(x: Tensor, group: Any, handle: Any, previous_event: Any = None) -> Tensor:
    """Each token's unweighted sum of its rows, on the handle's group."""
    _wait("fused_combine", previous_event)
    return uc.moe_combine(x, handle)


def _wait(op: str, event: Any) -> None:
    device = paddle.device
    wait_for(op, event, (device.Event,), lambda event: device.current_stream().wait_event(event))
