"""Checks a traced call, and puts its steps in the graph. Every tracer's calls come here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._call.checks import describe
from .._call.outputs import _targets, require_distinct_elements, require_target
from .._contracts.compiler import Operators
from .._contracts.errors import UnsupportedError
from .._contracts.op import Op, Tensors
from .._contracts.spec import Tensor
from .._groups.group import Group
from .._groups.resolving import resolve
from .._ops.moe.handle import Handle
from .._ops.moe.layouts import RowDims
from .moe_shapes import fixed_outputs
from .steps import BoundOp, Steps


class UntraceableError(UnsupportedError):
    pass


class State(NamedTuple):
    """What a graph knows of a call's state, such as a MoE handle."""

    #: Gives the state when the graph runs, unless a ticket does.
    kind: Callable[[], Any] | None = None
    ticket: Tensor = None
    #: The tokens and rows of a handle's dispatch.
    tokens: int | None = None
    dims: RowDims | None = None


def checked_steps(
    operators: Operators,
    op: Op,
    group: Group,
    tensors: Tensors,
    values: tuple[Any, ...],
    out: Any,
    state: State,
) -> Steps:
    framework, inputs = describe(op.operand_names(len(tensors), *values), tensors, group)
    bound = BoundOp(op, group, values, framework, operators)
    call = bound.call(inputs)
    outputs = fixed_outputs(call, state.tokens, state.dims) if state.kind else call.outputs
    if not outputs:
        raise UntraceableError(
            f"unicomm's {op.name} cannot be traced: its shapes are known only as it runs"
        )
    targets = [] if out is None else _targets(out, len(outputs))
    for target, spec in zip(targets, outputs, strict=False):
        require_target("out", framework, target, spec)
        require_distinct_elements("out", framework, target)
    return Steps(bound, call, outputs, state.kind, state.ticket)


def trace(
    operators: Operators,
    op: Op,
    group: Group,
    tensors: Tensors,
    values: tuple[Any, ...],
    out: Any,
    state: Any,
) -> Any:
    """A call under a tracer that runs our Python code as it is, as make_fx and fake tensors do."""

    def check() -> Steps:
        with operators.stand_ins():
            return checked_steps(operators, op, group, tensors, values, out, _known(state, group))

    steps = group._owner.checked(op.name, check)
    is_dispatch = isinstance(state, Handle) and not vars(state)
    result, ticket = steps.record(tensors, out, is_dispatch)
    if is_dispatch:
        give_ticket(state, group, ticket, tensors[1], result[1])
    return result


def give_ticket(handle: Any, group: Any, ticket: Tensor, ids: Tensor, row_ids: Tensor) -> None:
    """A dispatch's ids, as given and as delivered, size the calls on its handle."""
    handle._group, handle._ticket = group, ticket
    handle._tokens, handle._dims = ids.shape[0], tuple(row_ids.shape[:-1])


def _known(state: Any, group: Group) -> State:
    if state is None:
        return State()
    if not (isinstance(state, Handle) and vars(state)):
        return State(type(state))
    if resolve(state._group) is not group:
        raise ValueError(f"the handle is from a dispatch on another group than the given {group!r}")
    if known := getattr(state, "_routing", None):  # made outside the graph, so a constant of it
        return State(lambda: state, None, known.tokens, known.dims)
    return State(Handle, *(vars(state)[name] for name in ("_ticket", "_tokens", "_dims")))
