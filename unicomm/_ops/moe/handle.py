"""What a dispatch leaves behind, and what the ops that follow its routes have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._contracts.backend import Call
from ..._contracts.op import Checked, Op, Site, Tensors
from ..._contracts.spec import Spec, Tensor
from ..._engine.checks import require_same_place
from ..._engine.plan import Plan
from ..._groups.group import Group
from .routes import Routes


class Handle:
    """Where one dispatch sent its tokens. It has no public fields."""

    _group: Group
    #: The dispatch's number among the group's calls.
    _number: int
    #: An int32 copy of the ids, if the host has checked them.
    _ids: Tensor | None = None
    _routing: Routes


def routes_for(plan: Plan, operand: str, handle: Handle) -> Routes:
    """The handle's routes, if a call with this plan may follow them."""
    if plan.group is not handle._group:
        raise ValueError(
            f"the handle is from a dispatch on another group, {handle._group!r}, "
            f"than the given {plan.group!r}"
        )
    routes = handle._routing
    call, origin = plan.call, routes.call
    if call.framework is not origin.framework or call.device != origin.device:
        first = origin.inputs[0]
        require_same_place(
            operand, call.framework, call.inputs[0], "the dispatch", origin.framework, first
        )
    return routes


class Backward(Op):
    """Moves gradients along the routes of an earlier dispatch."""

    def __init__(self, name: str) -> None:
        self.name = name

    def bind(self, *tensors: Tensor) -> Any:
        return tensors, ()

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return ["the gradient"] * count

    def check(self, site: Site, inputs: Sequence[Spec]) -> Checked:
        return Checked([], {}, ", ".join(spec.text(0) for spec in inputs))

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        return handle._number

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs
