"""The steps that a traced call and its gradient put in a graph.

`Op.check` gives their shapes, which may be symbolic. When the graph runs, they make the usual
eager call and run `Op.backward`, so a compiled rank and an eager one can share a group.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .._call.node import Node
from .._call.outputs import listed
from .._call.plan import Plan
from .._call.run import run
from .._call.tickets import TICKETED, issue_ticket
from .._contracts.backend import Call
from .._contracts.compiler import Operators
from .._contracts.framework import Framework
from .._contracts.op import Checked, Gradients, Op, Site, Tensors
from .._contracts.spec import CPU, INT64, Spec, Tensor
from .._groups.group import Group

#: A step's last result when a later step refers to it: its number among the group's calls.
#: A state that the step has made, such as a MoE handle, is kept for as long as the ticket lives.
_TICKET = Spec((1,), INT64, CPU)


class BoundOp(Op):
    """An op with its group and values filled in, whose result is all of its outputs."""

    differentiable = False

    def __init__(
        self,
        op: Op,
        group: Group,
        values: tuple[Any, ...],
        framework: Framework,
        operators: Operators,
    ) -> None:
        self.op, self.group, self.values, self.framework = op, group, values, framework
        self.name, self.takes_strides = op.name, op.takes_strides
        self.operators, self._repeats_any_runner = operators, op._repeats_any_runner

    def call(self, inputs: Sequence[Spec]) -> Call:
        group = self.group
        checked = self.check(Site(group.rank, group.size, self.framework), inputs)
        return group._owner.planner.call(
            self.name, inputs, checked.outputs, checked.params, self.framework
        )

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return self.op.operand_names(count, *self.values)

    def bind(self, *tensors: Tensor) -> Any:
        return tensors, ()

    def check(self, site: Site, inputs: Sequence[Spec], *values: Any) -> Checked:
        return self.op.check(site, inputs, *self.values)

    def admit(self, plan: Plan, tensors: Tensors, state: Any) -> int:
        return self.op.admit(plan, tensors, state)

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs


class Steps:
    """A call as it is traced: a GradientNode. Its steps outlive it, and keep nothing symbolic."""

    def __init__(
        self, bound: BoundOp, call: Call, outputs: Sequence[Spec], kind: Any, ticket: Tensor
    ) -> None:
        self.name, self._bound, self._call, self._outputs = bound.name, bound, call, outputs
        self._kind, self._tickets = kind, [] if ticket is None else [ticket]
        self._moving = [bound.op.has_gradient(call, *output) for output in enumerate(outputs)]

    def record(self, tensors: Tensors, out: Any, makes_state: bool) -> tuple[Any, Tensor]:
        """The call's result, and the ticket of the state that it makes."""
        op, framework, count = self._bound.op, self._bound.framework, len(self._outputs)
        if out is None and op.differentiable and framework.needs_grad(tensors):
            results = framework.differentiate(self, tensors)
        else:
            results = self.run(tensors, numbered=makes_state)
        ticket = results[-1] if makes_state else None
        if out is None:
            return op.result(self._call, results[:count]), ticket
        for target, result in zip(listed(out), results[:count], strict=True):
            self._bound.operators.write(target, result)
        return tuple(out) if isinstance(out, list) else out, ticket

    def run(self, inputs: Tensors, numbered: bool) -> Tensors:
        step = functools.partial(_forward, self._bound, self._kind, bool(self._tickets), numbered)
        results = [*self._outputs, *[_TICKET] * numbered]
        return self._bound.operators.ordered(self.name, step, [*inputs, *self._tickets], results)

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        *outputs, ticket = results = self.run(inputs, numbered=True)
        saved = self._bound.op.saved(self._call, inputs, outputs)
        return results, [ticket, *(self._tickets or [ticket]), *saved]

    def constants(self, outputs: Tensors) -> list[Tensor]:
        return [t for t, moves in zip(outputs, [*self._moving, False], strict=True) if not moves]

    def backward(self, saved: Tensors, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        bound, inputs = self._bound, self._call.inputs
        # An output that this rank's loss ignores may count in another's: its zeros must travel.
        whole = [
            bound.operators.zeros(spec) if grad is None else grad
            for grad, spec, moves in zip(grads, self._outputs, self._moving, strict=False)
            if moves
        ]
        kinds = tuple(spec.like(()) for spec in inputs)
        step = functools.partial(_backward, bound, bool(self._kind), kinds, self._moving, needs)
        wanted = [spec for spec, needed in zip(inputs, needs, strict=True) if needed]
        shapes = [spec.shape for spec in inputs]
        name = f"{self.name}_backward"
        results = iter(bound.operators.ordered(name, step, [*saved, *whole], wanted, shapes))
        return [next(results) if needed else None for needed in needs]


def _forward(
    bound: BoundOp, kind: Any, refers: bool, numbered: bool, tensors: Tensors, shapes: object
) -> Tensors:
    group = bound.group
    if not (kind or numbered):
        return run(bound, group, tuple(tensors))  # type: ignore[no-any-return]
    state = TICKETED[group, tensors[-1].item()] if refers else kind and kind()
    operands = tuple(tensors[: len(tensors) - refers])

    def call_and_its_number() -> tuple[Any, int]:
        return run(bound, group, operands, state=state), group._owner.monitor.calls

    outputs, number = group._owner.together(bound.name, call_and_its_number)
    if not numbered:
        return outputs  # type: ignore[no-any-return]
    made = None if refers else state
    return [*outputs, issue_ticket(bound.framework, bound.operators, group, number, made)]


def _backward(
    bound: BoundOp,
    has_state: bool,
    kinds: Sequence[Spec],
    moving: Sequence[bool],
    needs: Sequence[bool],
    tensors: Tensors,
    shapes: Sequence[Sequence[int]],
) -> Tensors:
    group = bound.group
    inputs = tuple(map(Spec.like, kinds, shapes))
    call = group._owner.plans.get((bound, inputs))
    call = call or group._owner.plans.add((bound, inputs), bound.call(inputs))
    first = len(tensors) - sum(moving)
    (ticket, origin, *saved), given = tensors[:first], iter(tensors[first:])
    state = TICKETED[group, origin.item()] if has_state else None
    node = _Revived(bound.op, group, call, state, ticket.item())
    grads = node._propagate(saved, [next(given) if moves else None for moves in moving], needs)
    return bound.operators.owned(node._needed(grads, needs), tensors)


class _Revived(Node):
    """A node for the backward pass alone."""

    def __init__(self, op: Op, group: Group, call: Call, state: Any, number: int) -> None:
        self._op, self.group, self.call, self.state = op, group, call, state
        self.name, self._number = op.name, number
