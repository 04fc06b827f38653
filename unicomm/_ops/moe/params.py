"""The checks that the op `moe_dispatch` and the MoE steps share."""

from __future__ import annotations

from typing import Any

from ..._contracts.arguments import integer
from ..._contracts.backend import Call
from ..._contracts.params import Param, Schema
from ..params import one_of
from .ids import MAX_EXPERTS
from .layouts import LAYOUTS


def require_experts(experts: int, size: int) -> None:
    if not 0 < experts <= MAX_EXPERTS:
        raise ValueError(f"num_experts must be 1 to {MAX_EXPERTS}, not {experts}")
    if experts % size:
        raise ValueError(f"num_experts={experts} is not divisible by the {size} ranks")


def require_align(align: int, layout: str) -> None:
    if align < 1:
        raise ValueError(f"align must be 1 or more, not {align}")
    if align > 1 and layout != "expert":
        raise ValueError(f'align={align} needs the "expert" layout, not "{layout}"')


def require_spares(spares: int, experts: int, size: int, layout: str) -> None:
    if spares < 0:
        raise ValueError(f"spare_experts must be 0 or more, not {spares}")
    if spares and layout != "expert":
        raise ValueError(f'spare_experts={spares} needs the "expert" layout, not "{layout}"')
    if experts + size * spares > MAX_EXPERTS:
        raise ValueError(
            f"{experts} experts and spare_experts={spares} on each of {size} ranks "
            f"are above the limit of {MAX_EXPERTS}"
        )


def flag(default: bool, kind: type[Param] = Param) -> Param:
    return kind(default, lambda value, step: bool(value))


def _check_num_experts(experts: Any, step: Call) -> int:
    require_experts(count := integer("num_experts", experts), step.size)
    return count


def _check_align(align: Any, step: Call) -> int:
    require_align(multiple := integer("align", align), step.params["layout"])
    return multiple


#: The parameters that place each slot in a row.
PLACEMENT: Schema = {
    "num_experts": Param(check=_check_num_experts),
    "layout": one_of("layout", LAYOUTS),
    "align": Param(1, _check_align),
}
