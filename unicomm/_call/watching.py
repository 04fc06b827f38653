"""Calls that one of the framework's tools is watching: a dispatch mode, a tracer or a fake tensor.

The tool sees a call as one operator, and nothing of its work. On real tensors the operator runs at
once, under the usual autograd node. A traced call has no data yet, so `_tracing` takes it over.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._contracts.compiler import Operators
from .._contracts.errors import UnsupportedError
from .._contracts.framework import Framework
from .._contracts.op import Gradients, Tensors
from .._contracts.spec import CPU, Device, Spec, Tensor
from .._registry.frameworks import FRAMEWORK_BY_TYPE, framework_of
from .._system.interrupts import ignoring, reraise_interrupt
from .checks import describe
from .node import Node
from .plan import Plan
from .tickets import TICKETED

#: Makes a traced call: `trace(operators, op, group, tensors, values, out, state)`. It needs the
#: ops' shapes, so `_tracing` sets it.
trace: Callable[..., Any]


def intercept(tensors: Tensors) -> tuple[Tensors, Operators | None]:
    """`Framework.intercept`, for operands that have not been checked."""
    framework = FRAMEWORK_BY_TYPE.get(type(tensors[0])) or framework_of(tensors[0])
    return framework.intercept(tensors) if framework else (tensors, None)


def intercept_and_describe(
    names: Sequence[str], tensors: Tensors
) -> tuple[Tensors, Operators | None, Framework, list[Spec]]:
    tensors, operators = intercept(tensors)
    if operators is None:
        return tensors, None, *describe(names, tensors)
    with operators.stand_ins():
        return tensors, operators, *describe(names, tensors)


def must_run_at_once(framework: Framework, device: Device, operands: Sequence[Any]) -> bool:
    """Whether starting a call on another thread or stream would hide it from a tool."""
    try:
        operands, operators = framework.intercept(operands)
    except UnsupportedError as error:  # the call itself meets it again, and counts
        reraise_interrupt(error)
        return True
    return operators is not None and (device == CPU or operators.is_tracing(operands))


def as_operator(
    operators: Operators,
    plan: Plan,
    tensors: Tensors,
    fills: Any,
    execute: Callable[[Tensors], Tensors],
) -> list[Tensor]:
    """The outputs of `execute(tensors)`, unless the tool has them already, as a checkpoint may.

    `fills` is the state that the call fills in, if any. For that case a ticket goes with the
    outputs, and leads back to the state of the call that made them.
    """
    framework, group, name = plan.framework, plan.group, plan.op.name
    if fills is None:
        specs = plan.call.outputs or None
        return operators.ordered(name, lambda given, _: execute(given), tensors, specs)

    def with_ticket(given: Tensors, shapes: object) -> Tensors:
        outputs, number = execute(given), group._owner.monitor.calls
        TICKETED[group, number] = fills
        ticket = framework.from_ints([number], CPU)
        operators.when_freed(ticket, lambda: TICKETED.pop((group, number)))
        return [*outputs, ticket]

    *outputs, ticket = operators.ordered(name, with_ticket, tensors, None)
    if (filled := TICKETED[group, framework.unwatched(ticket.item)]) is not fills:
        vars(fills).update(vars(filled))
    return outputs


class WatchedNode(Node):
    """A tool may watch the backward pass, whether or not it has seen the forward one."""

    def backward(self, saved: Tensors, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        framework, plain_backward = self.call.framework, super().backward
        tensors: Tensors = [*saved, *(grad for grad in grads if grad is not None)]
        operators = None
        with ignoring(UnsupportedError):  # the gradient's first call meets it again, and counts
            tensors, operators = framework.intercept(tensors)
        if operators is None:
            return plain_backward(saved, grads, needs)
        if framework.needs_grad(tensors):  # one operator would have no second derivative
            if operators.is_tracing(tensors):
                error = UnsupportedError(f"{self.name}: a second derivative cannot be traced")
                self.group._owner.count_refusal(f"{self.name}.backward", error)
                raise error
            return plain_backward(saved, grads, needs)
        wanted = [spec for spec, needed in zip(self.call.inputs, needs, strict=True) if needed]
        count, is_given = len(saved), [grad is not None for grad in grads]

        def step(given: Tensors, shapes: object) -> Tensors:
            rest = iter(given[count:])
            found = plain_backward(
                given[:count], [next(rest) if g else None for g in is_given], needs
            )
            filled = (
                framework.zeros(spec) if grad is None else grad
                for grad, spec, needed in zip(found, self.call.inputs, needs, strict=True)
                if needed
            )
            return operators.owned([*filled], given)

        # Taking the turn runs started calls, which must not find themselves inside an operator.
        show = partial(operators.ordered, f"{self.name}_backward", step, tensors, wanted)
        results = iter(self.group._owner.together(f"{self.name}.backward", show))
        return [next(results) if needed else None for needed in needs]
