"""What a handle knows beyond the results of its dispatch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._call.checks import require_dtype, require_shape
from ..._call.plan import Plan
from ..._call.run import run
from ..._contracts.backend import Call, Runner
from ..._contracts.op import Checked, Op, Site, Tensors
from ..._contracts.spec import FLOAT32, INT32, Spec, Tensor
from ..._registry.steps import portable
from .handle import Handle, routes_for
from .layouts import dispatched_specs


def moe_sent_ids(handle: Handle) -> Tensor:
    """Local: the `[T, K]` ids of this rank's dispatch, as int32. They must not be written to."""
    routes = handle._routing
    return routes.loans.ids if routes.loans else routes.sent_ids()


def moe_tokens_by_source(handle: Handle) -> Tensor:
    """Local: how many of each rank's tokens came here, as int32 `[W]`."""
    call, slots = handle._routing.call, handle._routing.arrived_slots()
    framework, xp = call.framework, call.framework.namespace
    if isinstance(slots, Sequence):
        return framework.cast(framework.from_ints(slots, call.device), INT32)
    if 0 in slots.shape:
        return framework.zeros(call.inputs[1].like([call.size], INT32))
    return xp.sum(xp.any(slots >= 0, -1), -1, dtype=xp.int32)


def moe_return_weights(weights: Tensor, handle: Handle) -> Tensor:
    """Collective: float32 values shaped like `d.topk_weights`, back in their `[T, K]` slots."""
    return run(_RETURN_WEIGHTS, handle._group, (weights,), None, handle)


class _ReturnWeights(Op):
    name = "moe_return_weights"
    differentiable = False

    def bind(self, weights: Tensor) -> Any:
        return (weights,), ()

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return ["weights"]

    def check(self, site: Site, inputs: Sequence[Spec]) -> Checked:
        require_dtype("weights", inputs[0], [FLOAT32])
        return Checked([], {}, inputs[0].text(0))

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        (weights,), routes = plan.call.inputs, routes_for(plan, "weights", handle)
        shape = dispatched_specs(routes.call, routes.dims)[-2].shape
        require_shape("weights", weights, weights.shape == shape, str(list(shape)))
        return handle._number


@portable("moe_return_weights")
def _return_weights(call: Call) -> Runner:
    return lambda inputs, outputs: outputs.append(inputs[1]._routing.return_weights(inputs[0]))


_RETURN_WEIGHTS = _ReturnWeights()
