"""The op `moe_borrow`, and the call that returns its gradient. Each is the other's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._call.checks import require_shape
from ..._call.node import Node, summed
from ..._call.plan import Plan
from ..._call.run import run
from ..._contracts.backend import Call, Runner
from ..._contracts.op import Checked, Gradients, Site, Tensors, carries_gradient
from ..._contracts.spec import Spec, Tensor
from ..._registry.steps import portable
from ..formats import Format, format_of
from . import payloads
from .gradients import AlongRoutes
from .handle import Handle, routes_for
from .loans import Loans
from .on_handle import OnHandle
from .payloads import Form


class _Borrow(OnHandle):
    name = "moe_borrow"

    def bind(self, w: Any, local: int, spares: int) -> Any:
        if not isinstance(w, (tuple, list)):
            return (w,), (None, local, spares)
        if not w:
            raise ValueError("w must hold at least one tensor")
        return tuple(w), (format_of(w) or tuple, local, spares)

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return ["w"] if values[0] is None else [f"w[{index}]" for index in range(count)]

    def check(
        self, site: Site, inputs: Sequence[Spec], form: Form, local: int, spares: int
    ) -> Checked:
        if not spares:
            raise ValueError("the handle is from a dispatch without spare_experts")
        for name, spec in zip(self.operand_names(len(inputs), form), inputs, strict=True):
            fits = spec.shape[:1] == (local,)
            require_shape(name, spec, fits, f"[{local}, ...], an entry for each own expert")
        outputs = [spec.resized(0, spares) for spec in inputs]
        return Checked(outputs, {"form": form}, ", ".join(map(str, inputs)))

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        routes_for(plan, "w", handle)
        return handle._number

    def _traced_outputs(self, call: Call, sizes: object) -> Sequence[Spec]:
        return call.outputs if sizes else []

    def result(self, call: Call, outputs: Tensors) -> Any:
        return payloads.pack(outputs, call.params["form"])

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        return carries_gradient(output) and not isinstance(call.params["form"], Format)

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        return payloads.in_place_of(grads, _REPAY.follow(node, *payloads.present(grads)))


class _Repay(AlongRoutes):
    name = "moe_borrow.backward"

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        arguments = tuple(grads), grads[0].shape[0], node.call.inputs[0].shape[0]
        return run(BORROW, node.group, arguments, state=node.state)  # type: ignore[no-any-return]


@portable("moe_borrow")
def _lend(call: Call) -> Runner:
    framework = call.framework

    def lend(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        *own, handle = inputs
        loans: Loans = handle._routing.loans
        loans.lend(own, outputs)
        for output, spec in zip(outputs, call.outputs, strict=True):
            if (idle := spec.resized(0, spec.shape[0] - loans.busy)).numel:
                framework.copy(output[loans.busy :], framework.zeros(idle))

    return lend


@portable("moe_borrow.backward")
def _repay(call: Call) -> Runner:
    framework = call.framework

    def to_owners(handle: Handle, grad: Tensor) -> Tensor:
        routes = handle._routing
        assert routes.loans
        local = routes.call.params["num_experts"] // call.size
        total = framework.zeros(framework.spec(grad).resized(0, local))
        routes.loans.repay([grad], [total])
        return total

    def repay(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        *grads, handle = inputs
        outputs += (summed(framework, partial(to_owners, handle), grad) for grad in grads)

    return repay


BORROW, _REPAY = _Borrow(), _Repay()
