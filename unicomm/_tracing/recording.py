"""Checks a traced call, and puts its steps in the graph. Every tracer's calls come here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._call.checks import describe
from .._call.outputs import _targets, require_distinct_elements, require_target
from .._call.request import Request
from .._call.tickets import State
from .._contracts.compiler import Operators
from .._contracts.errors import UnsupportedError
from .._contracts.op import Op, Tensors
from .._contracts.spec import Tensor
from .._groups.group import Group
from .._groups.resolving import resolve
from .steps import BoundOp, Steps


class UntraceableError(UnsupportedError):
    pass


class Known(NamedTuple):
    """What a graph knows of a call's state, such as a MoE handle."""

    #: Gives the state when the graph runs, unless a ticket does.
    kind: Callable[[], Any] | None = None
    ticket: Tensor = None
    sizes: Any = None


def checked_steps(
    operators: Operators,
    op: Op,
    group: Group,
    tensors: Tensors,
    values: tuple[Any, ...],
    out: Any,
    state: Known,
) -> Steps:
    framework, inputs = describe(op.operand_names(len(tensors), *values), tensors, group)
    bound = BoundOp(op, group, values, framework, operators)
    call = bound.call(inputs)
    outputs = op._traced_outputs(call, state.sizes) if state.kind else call.outputs
    if not outputs:
        raise UntraceableError(
            f"unicomm's {op.name} cannot be traced: its shapes are known only as it runs"
        )
    targets = [] if out is None else _targets(out, len(outputs))
    for target, spec in zip(targets, outputs, strict=False):
        require_target("out", framework, target, spec)
        require_distinct_elements("out", framework, target)
    return Steps(bound, call, outputs, state.kind, state.ticket)


def trace(request: Request) -> Any:
    """A call under a tracer that runs our Python code as it is, as make_fx and fake tensors do."""
    op, group, tensors, values = request.op, request.group, request.tensors, request.values
    operators, out, state = request.operators, request.out, request.state
    assert operators

    def check() -> Steps:
        with operators.stand_ins():
            return checked_steps(operators, op, group, tensors, values, out, _known(state, group))

    steps = group._owner.queue.checked(op.name, check)
    is_new = isinstance(state, State) and not hasattr(state, "_group")
    result, ticket = steps.record(tensors, out, is_new)
    if is_new:
        state._group, state._ticket = group, ticket
        state._sizes = op._traced_sizes(request.args, result)
    return result


def _known(state: Any, group: Group) -> Known:
    if state is None:
        return Known()
    if not (isinstance(state, State) and hasattr(state, "_group")):
        return Known(type(state))
    if resolve(state._group) is not group:
        raise ValueError(f"the handle is from a call on another group than the given {group!r}")
    if hasattr(state, "_ticket"):
        return Known(type(state), state._ticket, state._sizes)
    return Known(lambda: state, None, state._real_sizes())  # a constant of the graph
