"""The op `moe_mlp`: its checks and its gradient."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..._call.checks import keywords, require_choice, require_dtype, require_shape
from ..._call.node import Node
from ..._call.plan import Plan
from ..._call.run import run
from ..._contracts.arguments import integer
from ..._contracts.backend import Call
from ..._contracts.errors import UnsupportedError
from ..._contracts.kernels import ACTIVATIONS
from ..._contracts.op import Checked, Gradients, Op, Site, Tensors
from ..._contracts.params import Param
from ..._contracts.spec import Spec
from ..._registry.frameworks import framework_of
from ..._registry.steps import Argument, portable
from ..params import one_of
from . import mlp_passes
from .dispatch import DISPATCH
from .expert_gemms import grouped_gemm_for
from .handle import Handle
from .ids import checked_ids, host_checks_ids
from .layouts import Layout
from .mlp_passes import Kept


class _Mlp(Op):
    name = "moe_mlp"
    operands = ("x", "topk_ids", "topk_weights", "gate_up", "down")

    def bind(self, *args: Any) -> Any:
        x, ids, weights, gate_up, down, activation, limit, spares = args
        if framework := framework_of(x):
            x, gate_up, down = framework.autocast((x, gate_up, down))
        limit = None if limit is None else integer("max_tokens", limit)
        values = activation, limit, integer("spare_experts", spares)
        return (x, ids, weights, gate_up, down), values

    def check(
        self, site: Site, inputs: Sequence[Spec], activation: str, limit: int | None, spares: int
    ) -> Checked:
        x, ids, _, gate_up, down = inputs
        require_choice("activation", activation, ACTIVATIONS)
        require_shape("x", x, len(x.shape) == 2, "[T, H]")
        require_dtype("x", x)
        width, shape = x.shape[1], gate_up.shape
        fits = len(shape) == 3 and shape[0] > 0 and shape[1] % 2 == 0 and shape[2] == width
        require_shape("gate_up", gate_up, fits, f"[L, 2 * I, {width}] with L above 0")
        expected = shape[0], width, shape[1] // 2
        require_shape("down", down, down.shape == expected, f"{list(expected)} to match gate_up")
        for name, spec in (("gate_up", gate_up), ("down", down)):
            require_dtype(name, spec, [x.dtype], " like x")
        options = site.size * shape[0], "expert", None, limit, 1, False, True, spares
        DISPATCH.check(site, inputs[:3], None, *options)
        params = {"activation": activation, "max_tokens": limit, "spare_experts": spares}
        text = f"{x.text(0)}, K={ids.shape[1]}, gate_up={gate_up}{keywords(**params)}"
        return Checked([], params, text)

    def _family(self, *values: Any) -> Hashable:
        return values

    def _resized(self, model: Call, inputs: Sequence[Spec], *values: Any) -> Checked | None:
        has_same_weights = [*inputs[3:]] == [*model.inputs[3:]]
        fits = has_same_weights and DISPATCH._resized(mlp_passes.dispatch_of(model), inputs[:3])
        return super()._resized(model, inputs) if fits else None

    def admit(self, plan: Plan, tensors: Tensors, kept: Kept) -> int:
        call, handle = plan.call, Handle()
        kept.handle, handle._number = handle, plan.group._owner.monitor.calls + 1
        kept.shared_memory = plan.group.shared_memory
        if not plan.on_cpu:
            _require_capturable(call)
        if host_checks_ids(call):
            handle._ids = checked_ids(
                mlp_passes.dispatch_of(call), call.framework.dense(tensors[1])
            )
        return 0

    def _traced_outputs(self, call: Call, sizes: None) -> Sequence[Spec]:
        if (limit := call.params["max_tokens"]) is None:
            return []
        x, dims = call.inputs[0], Layout.of(mlp_passes.dispatch_of(call)).worst_case(limit)
        return [x, x.like((*dims, call.inputs[3].shape[1]))]

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        return index == 0

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[0], *inputs[3:], *outputs[1:]

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        needs = tuple(node.needs[3:])
        arguments = (grads[0], *saved), node.call.params["activation"], needs
        x, weights, *matrices = run(_BACKWARD, node.group, arguments, state=node.state)
        return x, None, weights, *(matrices.pop(0) if needed else None for needed in needs)


class _Backward(Op):
    name = "moe_mlp.backward"
    differentiable = False

    def bind(self, tensors: Tensors, *values: Any) -> Any:
        return tensors, values

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return ["the gradient", *["a saved tensor"] * (count - 1)]

    def check(
        self, site: Site, inputs: Sequence[Spec], activation: str, needs: tuple[bool, bool]
    ) -> Checked:
        return Checked([], {"activation": activation, "needs": needs}, inputs[0].text(0))

    def _family(self, *values: Any) -> Hashable:
        return values

    def admit(self, plan: Plan, tensors: Tensors, kept: Kept) -> int:
        return kept.handle._number

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs


def _require_capturable(call: Call) -> None:
    streams = call.framework.streams(call.device)
    if streams is None or not streams.is_capturing():
        return
    if call.params["max_tokens"] is None:
        raise ValueError("a graph can hold the call only with max_tokens")
    if grouped_gemm_for(call) is None:
        raise UnsupportedError(
            f"moe_mlp: a graph cannot hold the call, as {call.framework.name} has no grouped GEMM "
            f"for gate_up {call.inputs[3]} on {call.device}, and the host must read the counts"
        )


_ACTIVATION = one_of("activation", ACTIVATIONS)
portable("moe_mlp", activation=_ACTIVATION, max_tokens=Param(None), spare_experts=Param(0))(
    mlp_passes.Forward
)
portable("moe_mlp.backward", activation=_ACTIVATION, needs=Argument((True, True)))(
    mlp_passes.backward
)

MLP, _BACKWARD = _Mlp(), _Backward()
