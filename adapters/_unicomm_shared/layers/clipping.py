"""Clipping by the norm of the dense model's gradient."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import unicomm as uc
from unicomm.plugin import Tensor

from . import parts
from .base import Layer
from .moe import MoE, holder_of
from .toolkit import Toolkit

#: The groups that divide a parameter. A parallel layer inside an expert has two.
Groups = tuple[uc.Group, ...]


def clip_grad_norm(kit: Toolkit, module: Any, max_norm: float) -> Tensor:
    if not hasattr(module, "named_parameters"):
        problem = f"it takes the module, not a {type(module).__name__}, to see what is divided"
        raise TypeError(f"clip_grad_norm_: {problem}")
    if not isinstance(max_norm, numbers.Real) or not float(max_norm) >= 0:
        raise ValueError(f"clip_grad_norm_: max_norm must be 0 or more, not {max_norm!r}")
    xp, parameters = kit.namespace, [*module.parameters()]
    if not parameters:
        return xp.zeros([])
    holder = holder_of(kit, module)
    dividers = dict(_dividers(kit, module, (holder.group,) if holder else ()))
    # Every rank sums over each group, also if it has no gradient there.
    grads: dict[Groups, list[Tensor]] = {groups: [] for groups in [(), *dividers.values()]}
    for parameter in parameters:
        if (grad := kit.gradient_to_clip(parameter)) is not None:
            grads[dividers.get(id(parameter), ())].append(grad)

    with parts.locally(), xp.no_grad():
        norm = dense_norm(kit, grads, parameters)
        zero = xp.zeros_like(norm)
        factor = xp.where(norm > max_norm, max_norm / (norm + 1e-6), zero + 1)
        # An overflow on one rank reaches all, so that their loss scalers skip the same steps.
        factor = xp.where(norm.isfinite(), factor, zero + math.nan)
        for alike in grads.values():
            for grad in alike:
                kit.scale(grad, factor)
    return norm


def dense_norm(
    kit: Toolkit, grads: dict[Groups, list[Tensor]], parameters: Sequence[Tensor]
) -> Tensor:
    """Collective. Of gradients by the groups that divide them, on the first parameter's device."""
    xp = kit.namespace
    dtype = xp.float64 if any(p.dtype == xp.float64 for p in parameters) else xp.float32
    total = zero = xp.zeros([], dtype=dtype, device=parameters[0].device)
    for groups, alike in grads.items():
        squares = kit.sum_of_squares(alike, dtype).to(zero.device) if alike else zero
        for group in groups:
            squares = uc.all_reduce(squares, group=group)
        total = total + squares
    return total.sqrt()


def _dividers(kit: Toolkit, module: Any, outer: Groups) -> Iterator[tuple[int, Groups]]:
    """The id of each divided tensor, with its groups."""
    cuts = module._stored_cuts() if isinstance(module, Layer) else {}
    for name, tensor in kit.own_tensors(module).items():
        if groups := (*outer, module.group) if name in cuts else outer:
            yield id(tensor), groups
    for name, child in kit.children(module).items():
        is_divided = isinstance(module, MoE) and name == "experts."
        yield from _dividers(kit, child, (*outer, module.group) if is_divided else outer)
