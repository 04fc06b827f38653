"""The calls that move gradients along the routes of an earlier dispatch.

Spreading tokens to rows and summing rows into tokens are each other's gradient.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..._call.node import Node
from ..._call.plan import Plan
from ..._call.run import run
from ..._contracts.backend import Call
from ..._contracts.op import Checked, Gradients, Op, Site, Tensors
from ..._contracts.spec import FLOAT32, Spec, Tensor
from .handle import Handle

#: float32 holds every integer up to this.
_EXACT = 2**24


class AlongRoutes(Op):
    twice_differentiable = True

    def bind(self, *tensors: Tensor) -> Any:
        return tensors, ()

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return ["the gradient"] * count

    def check(self, site: Site, inputs: Sequence[Spec], *values: Any) -> Checked:
        return Checked([], {}, ", ".join(spec.text(0) for spec in inputs))

    def _family(self, *values: Any) -> Hashable:
        return values

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        return handle._number

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs

    def follow(self, node: Node, *tensors: Tensor) -> Tensors:
        """Makes this call on the routes of the node's."""
        return run(self, node.group, tensors, state=node.state)  # type: ignore[no-any-return]


class _Spread(AlongRoutes):
    name = "moe_combine.backward"

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        return RETURN.follow(node, *grads)


class _SpreadWeighted(AlongRoutes):
    """Both gradients of a weighted combine. Its peers may make `_Spread` in its place."""

    name = _Spread.name
    differentiable = False

    def bind(self, *args: Any) -> Any:
        return args[:-1], args[-1:]

    def check(self, site: Site, inputs: Sequence[Spec], *values: Any) -> Checked:
        return Checked([], {"for_weights": values[0]}, inputs[0].text(0))


class _Return(AlongRoutes):
    name = "moe_redispatch.backward"

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        return [SPREAD.follow(node, grad)[0] for grad in grads]


class _ReturnWithWeights(AlongRoutes):
    name = "moe_dispatch.backward"

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        return [_to_entries(node, grads[0]), *RETURN.backward(node, (), grads[1:])]


def _to_entries(node: Node, slots: Tensor) -> Tensor:
    """`[T, K]` values, placed as the dispatch placed its weights.

    A row does not know which slot it came from. So each entry sends a label to its slot, gets all
    the values and labels of its token, and picks the value beside its own label.
    """
    call, framework, entries = node.call, node.call.framework, node.call.inputs[0]
    xp = framework.namespace
    numbers = range(call.rank + 1, entries.numel * call.size + 1, call.size)  # 0 is no entry
    labels = framework.reshape(framework.from_ints(numbers, call.device), entries.shape)
    (values,) = SPREAD.follow(node, slots)
    for digit in (labels % _EXACT, labels // _EXACT):
        mine = framework.cast(digit, FLOAT32)
        (of_token,) = SPREAD.follow(node, *RETURN_WITH_WEIGHTS.follow(node, mine))
        values = xp.where(of_token == mine, values, xp.full_like(values, 0))
    return xp.sum(values, -1)[..., None] if entries.shape[-1] == 1 else values


SPREAD, RETURN, RETURN_WITH_WEIGHTS = _Spread(), _Return(), _ReturnWithWeights()
SPREAD_WEIGHTED = _SpreadWeighted()
