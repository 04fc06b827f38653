"""The op `moe_redispatch`: other tokens along the routes of an earlier dispatch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..._call.node import Node
from ..._call.plan import Plan
from ..._contracts.backend import Call, Runner
from ..._contracts.op import Checked, Gradients, Site, Tensors, carries_gradient
from ..._contracts.spec import Spec, Tensor
from ..._registry.steps import portable
from ..formats import Format
from . import payloads
from .gradients import RETURN
from .handle import Handle, routes_for
from .layouts import RowDims, as_rows
from .on_handle import OnHandle, for_any_rows
from .payloads import Form


class _Redispatch(OnHandle):
    name = "moe_redispatch"

    def bind(self, x: Any) -> Any:
        tensors, form = payloads.unpack(x)
        return tuple(tensors), (form,)

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return payloads.names(count, values[0])

    def check(self, site: Site, inputs: Sequence[Spec], form: Form) -> Checked:
        payloads.require_tokens(inputs, form)
        return Checked([], {"form": form}, payloads.text(inputs, form))

    def _family(self, *values: Any) -> Hashable:
        return values

    def _resized(self, model: Call, inputs: Sequence[Spec], form: Form) -> Checked | None:
        return super()._resized(model, inputs) if payloads.have_equal_rows(inputs) else None

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        tokens, routed = plan.call.inputs[0].shape[0], routes_for(plan, "x", handle).tokens
        if tokens != routed:
            raise ValueError(f"x has {tokens} tokens, but the handle's dispatch had {routed}")
        return handle._number

    def _traced_outputs(self, call: Call, sizes: tuple[int, RowDims] | None) -> Sequence[Spec]:
        return as_rows(call.inputs, sizes[1]) if sizes else []

    def result(self, call: Call, outputs: Tensors) -> Any:
        return payloads.pack(outputs, call.params["form"])

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        return carries_gradient(output) and not isinstance(call.params["form"], Format)

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        return payloads.in_place_of(grads, RETURN.follow(node, *payloads.present(grads)))


@portable("moe_redispatch")
@for_any_rows
def _send_again(call: Call) -> Runner:
    specs = tuple(call.inputs)

    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        *tensors, handle = inputs
        routes = handle._routing
        outputs += routes.spread(specs, tensors, routes.call.params["zero_fill"])

    return run


@portable("moe_redispatch.backward")
@for_any_rows
def _return_gradients(call: Call) -> Runner:
    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        *rows, handle = inputs
        outputs += (handle._routing.return_gradient(grad, call.deterministic) for grad in rows)

    return run


REDISPATCH = _Redispatch()
