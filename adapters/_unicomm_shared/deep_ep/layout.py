"""The tables of `get_dispatch_layout`. The ops route by the ids alone, but callers read these."""

from __future__ import annotations

from typing import NamedTuple

from unicomm.plugin import DType, Framework, Spec, Tensor

from .base import INT32

BOOL = DType("bool", 1)


class Layout(NamedTuple):
    tokens_per_rank: Tensor
    tokens_per_expert: Tensor
    is_token_in_rank: Tensor


def layout_specs(ids: Spec, experts: int, ranks: int) -> list[Spec]:
    counts = [ids.like([length], INT32) for length in (ranks, experts)]
    return [*counts, ids.like([ids.shape[0], ranks], BOOL)]


def layout_of(framework: Framework, ids: Tensor, experts: int, ranks: int) -> Layout:
    """An id out of range counts for nothing here. The dispatch then raises for it."""
    spec, xp = framework.spec(ids), framework.namespace
    if not spec.numel:
        return Layout(*map(framework.zeros, layout_specs(spec, experts, ranks)))
    ops = framework.tensor_ops(spec.device)
    unused = xp.full_like(ids, experts)
    ids = framework.cast(xp.where((ids >= 0) & (ids < unused), ids, unused), INT32)
    ones = ops.full([spec.numel], 1, INT32)
    per_expert = ops.add_at(experts + 1, ids.flatten(), ones)[:experts]
    owners = ids // (experts // ranks)
    in_rank = xp.any(owners.unsqueeze(-1) == ops.arange(ranks), 1)
    return Layout(xp.sum(in_rank, 0, dtype=xp.int32), per_expert, in_rank)


def ids_for(framework: Framework, is_token_in_rank: Tensor, local_experts: int) -> Tensor:
    """`[T, W]` ids that name the first expert of each rank that a token goes to."""
    spec, xp = framework.spec(is_token_in_rank), framework.namespace
    if not spec.numel:
        return framework.empty(spec.like(dtype=INT32))
    firsts = framework.tensor_ops(spec.device).arange(spec.shape[1]) * local_experts
    return xp.where(is_token_in_rank, firsts, xp.full_like(firsts, -1))
