"""Any op under torch.compile: a call is one ordered step of the graph, and its gradient another.

These are the functions that dynamo traces. Only it imports this module; see redirects.py.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._contracts.arguments import named
from .._contracts.op import Op
from .._contracts.spec import Tensor
from .._groups import resolving, world
from .._groups.group import Group
from .._ops import send_recv
from .._ops.formats import fp8, mxfp8
from .compiler import compiler
from .escapes import break_graph, object_at
from .recording import Known, UntraceableError, checked_steps
from .redirects import REDIRECTED
from .started import done as done
from .started import start as start
from .started import wait as wait

for _function in REDIRECTED:
    compiler.leave_eager(_function)


# Dynamo traces the functions from here to `_record`. Objects enter a graph as their ids, on which
# dynamo then guards.


def run(op: Op, group: Any, args: tuple[Any, ...], out: Any = None, state: Any = None) -> Any:
    _require_no_array(args[0])
    group_id = _group_id(group)
    if state is None:
        return _record(id(op), group_id, args, out, None, None)[0]
    kind_id = id(type(state))
    if (ticket := getattr(state, "_ticket", None)) is not None:
        if _group_id(state._group) != group_id:
            break_graph("its handle is from a call on another group")
        return _record(id(op), group_id, args, out, kind_id, ticket, state._sizes)[0]
    result, own = _record(id(op), group_id, args, out, kind_id, None)
    state._group, state._ticket, state._sizes = group, own, op._traced_sizes(args, result)
    return result


def send(x: Tensor, dst: int, *, group: Any = None) -> None:
    _require_no_array(x)
    _message("send", x, dst, _group_id(group))


def recv(out: Tensor, src: int, *, group: Any = None) -> Tensor:
    _require_no_array(out)
    _message("recv", out, src, _group_id(group))
    return out


def mxfp8_quantize(x: Tensor, *, rounding: str = "floor") -> mxfp8.MXFP8:
    _require_no_array(x)
    return mxfp8.MXFP8(*_mxfp8_quantize(x, rounding))


def mxfp8_dequantize(q: mxfp8.MXFP8, dtype: Any = "float32") -> Tensor:
    _require_no_array(q)
    return _mxfp8_dequantize(q, dtype)


def fp8_quantize(x: Tensor, *, power_of_two: bool = False) -> fp8.FP8:
    _require_no_array(x)
    return fp8.FP8(*_fp8_quantize(x, power_of_two))


def fp8_dequantize(q: fp8.FP8, dtype: Any = "float32") -> Tensor:
    _require_no_array(q)
    return _fp8_dequantize(q, dtype)


def _group_id(group: Any) -> int:
    if isinstance(group, Group):
        return id(group)
    identity: int = _resolve_id(id(group)) if compiler.needs_id(group) else _resolve(group)
    if group is None:  # reading this makes dynamo compile again once that group has closed
        default: Any = world._world
        assert (id(default), default._owner.ended) == (identity, None)
    return identity


def _require_no_array(operand: Any) -> None:
    """Dynamo would pass it off as a tensor."""
    for part in operand if isinstance(operand, (tuple, list)) else [operand]:
        if isinstance(part, np.ndarray):
            break_graph("it is given a NumPy array")


@compiler.constant
def _resolve(group: Any) -> int:
    """Joins or adopts for real."""
    return id(resolving.resolve(group))


@compiler.constant
def _resolve_id(native_id: int) -> int:
    return id(resolving.resolve(object_at(native_id)))


@compiler.in_graph
def _record(
    op_id: int,
    group_id: int,
    args: tuple[Any, ...],
    out: Any,
    kind_id: int | None,
    ticket: Tensor,
    sizes: Any = None,
) -> tuple[Any, Tensor]:
    """The call's result, and its ticket if it has made a state of the given kind."""
    op, group = object_at(op_id), object_at(group_id)
    state = Known(object_at(kind_id) if kind_id else None, ticket, sizes)
    try:
        tensors, values = op.bind(*args)
        steps = checked_steps(compiler.operators, op, group, tensors, values, out, state)
    except UntraceableError as error:
        raise compiler.GraphBreak(str(error)) from None
    except (TypeError, ValueError) as error:
        if not compiler.may_break():  # else the eager call will count
            group._owner.queue.count_refusal(op.name, error)
        raise named(op.name, error) from None
    return steps.record(tensors, out, makes_state=kind_id is not None and ticket is None)


@compiler.in_graph
def _message(op: str, tensor: Tensor, peer: int, group_id: int) -> Tensor:
    return send_recv.as_operator(compiler.operators, op, tensor, peer, object_at(group_id))


# These show themselves to any tracer, once dynamo has left them to run on its stand-ins.


@compiler.in_graph
def _mxfp8_quantize(x: Tensor, rounding: str) -> list[Tensor]:
    return [*mxfp8.mxfp8_quantize(x, rounding=rounding)]


@compiler.in_graph
def _mxfp8_dequantize(q: mxfp8.MXFP8, dtype: Any) -> Tensor:
    return mxfp8.mxfp8_dequantize(q, dtype)


@compiler.in_graph
def _fp8_quantize(x: Tensor, power_of_two: bool) -> list[Tensor]:
    return [*fp8.fp8_quantize(x, power_of_two=power_of_two)]


@compiler.in_graph
def _fp8_dequantize(q: fp8.FP8, dtype: Any) -> Tensor:
    return fp8.fp8_dequantize(q, dtype)
