"""Mixture of experts: sending tokens to their experts, and summing what comes back."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._contracts.spec import Tensor
from ..._engine.run import run
from .combine import COMBINE
from .dispatch import DISPATCH
from .handle import Handle
from .redispatch import REDISPATCH


class Dispatched(NamedTuple):
    """What `moe_dispatch` delivers to this rank's experts."""

    #: `[rows, H]`, in the form of the given `x` or of `quant`.
    x: Any
    #: Local expert numbers: `[rows, 1]`, or `[rows, K]` in the "rank" layout.
    topk_ids: Tensor
    #: float32, shaped like `topk_ids`.
    topk_weights: Tensor
    #: int64 `[num_experts / W]`, counting slots.
    tokens_per_expert: Tensor
    handle: Handle


def moe_dispatch(
    x: Any,
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    layout: str = "expert",
    quant: str | None = None,
    max_tokens: int | None = None,
    *,
    align: int = 1,
    zero_fill: bool = True,
    group: Any = None,
) -> Dispatched:
    """Sends each of the `[T, H]` tokens to the ranks that hold its `[T, K]` experts.

    `x` may also be an FP8, an MXFP8 or a tuple of `[T, ...]` tensors. Expert e lives on rank
    `e // (num_experts / W)`, and id -1 is an unused slot.

    The "expert" layout has a row for each slot, sorted by local expert, source rank, token and
    slot, and each expert's rows start at a multiple of `align`. The "padded" layout has the same
    rows as `[num_experts / W, W * max_tokens, H]`. The "rank" layout has a row for each token with
    an expert here, sorted by source rank and token.

    `max_tokens` fixes the shapes at their worst case, so that a device never waits for the host.
    Unused rows have id -1 and weight 0. They hold zeros, or anything with `zero_fill=False`.
    """
    handle = Handle()
    args = (x, topk_ids, topk_weights, num_experts, layout, quant, max_tokens, align, zero_fill)
    rows, ids, weights, counts = run(DISPATCH, group, args, None, handle)
    return Dispatched(rows, ids, weights, counts, handle)


def moe_redispatch(x: Any, handle: Handle, *, group: Any = None) -> Any:
    """Sends other tokens along the routes of an earlier dispatch, and returns their rows.

    `x` takes the same forms as there. `group`, if given, must be that of the dispatch.
    """
    return run(REDISPATCH, _group_for("moe_redispatch", handle, group), (x,), None, handle)


def moe_combine(
    y: Tensor,
    handle: Handle,
    *,
    weights: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    group: Any = None,
) -> Tensor:
    """For each token of the dispatch, the float32 sum of its rows of `y`, as `[T, H']`.

    Each row is first multiplied by its entry of the `[rows, 1]` `weights`. The `[T, H']` `bias` is
    added last, before the one rounding. `group`, if given, must be that of the dispatch.
    """
    return run(COMBINE, _group_for("moe_combine", handle, group), (y, weights, bias), out, handle)


def _group_for(op: str, handle: Handle, group: Any) -> Any:
    if not isinstance(handle, Handle):
        raise TypeError(f"{op}: handle must come from moe_dispatch, not be {type(handle).__name__}")
    return handle._group if group is None else group
