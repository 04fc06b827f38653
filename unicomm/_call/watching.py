"""Calls that one of the framework's tools is watching: a dispatch mode, a tracer or a fake tensor.

The tool sees a call as one operator, and nothing of its work. On real tensors the operator runs at
once, under the usual autograd node. A traced call has no data yet, so `_tracing` takes it over.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._contracts.compiler import Operators
from .._contracts.framework import Framework
from .._contracts.op import Tensors
from .._contracts.spec import Spec, Tensor
from .._queue.queue import Queue
from .._registry.frameworks import framework_of
from .._system.interrupts import reraise_interrupt
from .checks import describe
from .node import record
from .outputs import listed
from .plan import Plan
from .request import Request
from .tickets import TICKETED, issue_ticket

#: Makes a call whose tensors have no data. It needs the graph's steps, so `_tracing` sets it.
trace: Any = None


def intercept_and_describe(
    names: Sequence[str], tensors: Tensors
) -> tuple[Tensors, Operators | None, Framework, list[Spec]]:
    """For a local op, which makes no request."""
    framework = framework_of(tensors[0])
    tensors, operators = framework.intercept(tensors) if framework else (tensors, None)
    if operators is None:
        return tensors, None, *describe(names, tensors)
    with operators.stand_ins():
        return tensors, operators, *describe(names, tensors)


def show(
    request: Request,
    queue: Queue,
    enter_and_run: Callable[[Request, Queue, Callable[[Request], Any]], Any],
) -> Any:
    """The tool decides whether the call runs. If so, that is a call of its own within this one."""
    op, group, operators = request.op, request.group, request.operators
    assert operators
    if op._shown:
        return op._shown(request, queue)
    if operators.is_tracing(request.tensors):
        queue.turn.settle()
        return trace(request)
    queue.checked(op.name, operators.unwatched, request.admit)
    queue.turn.settle()

    def check_and_run(given: Tensors) -> Any:  # the tool may have changed the tensors
        again = Request(op, group, request.args, None, request.state)
        again.tensors, again.values = given, request.values
        queue.checked(op.name, again.admit)
        return enter_and_run(again, queue, lambda _: again.plan.execute(given, again.state, None))

    plan, execute = request.plan, partial(queue.turn.take, op.name, check_and_run)
    if not op._is_operator:
        return op.result(plan.call, operators.unwatched(partial(execute, request.tensors)))
    fills = None if request.subject else request.state
    calls = queue.monitor.calls
    try:
        outputs = _as_operator(operators, plan, request.tensors, fills, execute)
    except Exception as error:
        reraise_interrupt(error)
        if queue.monitor.calls == calls:  # the tool has refused it
            queue.refuse(op.name, error)
        raise
    if request.targets is None:
        if op.differentiable and plan.framework.needs_grad(request.tensors):
            return record(plan, request.state, request.tensors, outputs)
        return op.result(plan.call, outputs)
    for target, output in zip(listed(request.out), outputs, strict=True):
        operators.write(target, output)
    return request.given_out()


def _as_operator(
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
        return [*outputs, issue_ticket(framework, operators, group, number, fills)]

    *outputs, ticket = operators.ordered(name, with_ticket, tensors, None)
    if (filled := TICKETED[group, framework.unwatched(ticket.item)]) is not fills:
        vars(fills).update(vars(filled))
    return outputs
