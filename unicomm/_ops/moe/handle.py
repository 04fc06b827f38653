"""What a dispatch leaves behind, and what the ops that follow its routes have in common."""

from __future__ import annotations

from ..._call.checks import require_same_place
from ..._call.plan import Plan
from ..._call.tickets import State
from ..._contracts.spec import Tensor
from .layouts import RowDims
from .routes import Routes


class Handle(State):
    """Where one dispatch sent its tokens. It has no public fields."""

    #: The dispatch's number among the group's calls.
    _number: int
    #: An int32 copy of the ids, if the host has checked them.
    _ids: Tensor | None = None
    _routing: Routes
    #: L and S. A compiler needs them before the dispatch has run.
    _experts = 0, 0

    def _real_sizes(self) -> tuple[int, RowDims]:
        return self._routing.tokens, self._routing.dims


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
