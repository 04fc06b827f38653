"""What the public ops that follow a handle's routes have in common."""

from __future__ import annotations

from collections.abc import Callable

from ..._call.plan import Plan
from ..._contracts.backend import Call
from ..._contracts.op import Op
from .routes_exchange import ExchangeRoutes


class OnHandle(Op):
    twice_differentiable = True

    def _explained(self, plan: Plan) -> tuple[Call, Callable[[Call], object]]:
        """It plans its exchange as it runs, from the handle. A dispatch's stands in for that."""
        return plan.call, ExchangeRoutes.plan
