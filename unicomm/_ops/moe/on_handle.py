"""What the ops that follow a handle's routes have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._call.plan import Plan
from ..._contracts.backend import Call, Runner
from ..._contracts.op import Op
from .routes_exchange import ExchangeRoutes


class OnHandle(Op):
    twice_differentiable = True

    def _explained(self, plan: Plan) -> tuple[Call, Callable[[Call], object]]:
        """It plans its exchange as it runs, from the handle. A dispatch's stands in for that."""
        return plan.call, ExchangeRoutes.plan


def for_any_rows(build: Callable[[Call], Runner]) -> Callable[[Call], Runner]:
    """For a portable form that takes no time to build, and so needs no choosing again either."""

    def build_resizable(call: Call) -> Runner:
        runner: Any = build(call)
        runner.resized = build_resizable
        return runner  # type: ignore[no-any-return]

    return build_resizable
