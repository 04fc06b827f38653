"""Any op under torch.compile: a call is one ordered step of the graph, and its gradient another.

These are the functions that dynamo traces. Only it imports this module; see redirects.py.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._contracts.arguments import named
from .._contracts.framework import Framework
from .._contracts.op import Op, Tensors
from .._contracts.spec import UINT8, Spec, Tensor
from .._engine.checks import describe, float_dtype, require_shape
from .._engine.outputs import _targets, require_distinct_elements, require_target
from .._groups import resolving, world
from .._groups.group import Group
from .._ops import mxfp8, send_recv
from .compiler import compiler
from .escapes import break_graph as _break
from .escapes import object_at as _object
from .moe_shapes import fixed_outputs
from .redirects import REDIRECTED
from .started import done as done
from .started import start as start
from .started import wait as wait
from .steps import BoundOp, Steps

for _function in REDIRECTED:
    compiler.leave_eager(_function)


# Dynamo traces the functions from here to `_record`. Objects enter a graph as their ids, on which
# dynamo then guards.


def run(op: Op, group: Any, args: tuple[Any, ...], out: Any = None, state: Any = None) -> Any:
    _require_no_array(args[0])
    group_id = _group_id(group)
    if state is None:
        return _record(id(op), group_id, args, out, None, None)[0]
    ticket, tokens = getattr(state, "_ticket", None), getattr(state, "_tokens", None)
    result, own = _record(id(op), group_id, args, out, id(type(state)), ticket, tokens=tokens)
    if ticket is None:
        state._group, state._ticket, state._tokens = group, own, args[0].shape[0]
    return result


def send(x: Tensor, dst: int, *, group: Any = None) -> None:
    _require_no_array(x)
    _send(x, dst, _group_id(group))


def recv(out: Tensor, src: int, *, group: Any = None) -> Tensor:
    _require_no_array(out)
    _recv(out, src, _group_id(group))
    return out


def mxfp8_quantize(x: Tensor, *, rounding: str = "floor") -> mxfp8.MXFP8:
    _require_no_array(x)
    return mxfp8.MXFP8(*_quantize(x, rounding))


def mxfp8_dequantize(q: mxfp8.MXFP8, dtype: Any = "float32") -> Tensor:
    _require_no_array(q)
    return _dequantize(q, dtype)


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
            _break("it is given a NumPy array")


@compiler.constant
def _resolve(group: Any) -> int:
    """Joins or adopts for real."""
    return id(resolving.resolve(group))


@compiler.constant
def _resolve_id(native_id: int) -> int:
    return id(resolving.resolve(_object(native_id)))


@compiler.in_graph
def _record(
    op_id: int,
    group_id: int,
    args: tuple[Any, ...],
    out: Any,
    kind_id: int | None,
    ticket: Tensor,
    tokens: int | None = None,
) -> tuple[Any, Tensor]:
    """The call's result, and its ticket if it has made a state of the given kind."""
    op, group = _object(op_id), _object(group_id)
    try:
        tensors, values = op.bind(*args)
        framework, inputs = describe(op.operand_names(len(tensors), *values), tensors, group)
        bound = BoundOp(op, group, values, framework)
        call = bound.call(inputs)
        outputs = call.outputs if kind_id is None else fixed_outputs(call, tokens)
        if not outputs:
            raise compiler.GraphBreak(
                f"unicomm's {op.name} cannot be traced: its shapes are known only as it runs"
            )
        targets = [] if out is None else _targets(out, len(outputs))
        for target, spec in zip(targets, outputs, strict=False):
            require_target("out", framework, target, spec)
            require_distinct_elements("out", framework, target)
    except (TypeError, ValueError) as error:
        if not compiler.may_break():  # else the eager call will count
            group._owner.count_refusal(op.name, error)
        raise named(op.name, error) from None

    steps = Steps(bound, call, outputs, kind_id and _object(kind_id), ticket)
    if out is None and op.differentiable and framework.needs_grad(tensors):
        results = framework.differentiate(steps, tensors)
    else:
        results = steps.run(tensors, numbered=kind_id is not None and ticket is None)
    results, own = results[: len(outputs)], results[-1] if kind_id else None
    if out is None:
        return op.result(call, results), own
    for target, result in zip(targets, results, strict=True):
        compiler.write(target, result)
    return tuple(out) if isinstance(out, list) else out, own


@compiler.in_graph
def _send(x: Tensor, dst: int, group_id: int) -> Tensor:
    framework, spec = _described("send", "x", x)
    group, nothing = _object(group_id), spec.like([0], UINT8)

    def step(tensors: Tensors, shapes: object) -> Tensors:
        send_recv.send(tensors[0], dst, group=group)
        return [framework.empty(nothing)]

    return compiler.ordered("send", step, [x], [nothing])[0]


@compiler.in_graph
def _recv(out: Tensor, src: int, group_id: int) -> Tensor:
    framework, spec = _described("recv", "out", out)
    group = _object(group_id)
    try:
        require_distinct_elements("out", framework, out)
    except ValueError as error:
        raise named("recv", error) from None

    def step(tensors: Tensors, shapes: object) -> Tensors:
        return [send_recv.recv(framework.empty(framework.spec(tensors[0])), src, group=group)]

    compiler.write(out, *compiler.ordered("recv", step, [out], [spec]))
    return out


@compiler.in_graph
def _quantize(x: Tensor, rounding: str) -> Tensors:
    _, spec = _described("mxfp8_quantize", "x", x)
    require_shape("mxfp8_quantize: x", spec, len(spec.shape) > 0, "[..., K]")
    return compiler.ordered(
        "mxfp8_quantize",
        lambda tensors, _: mxfp8.mxfp8_quantize(tensors[0], rounding=rounding),
        [x],
        mxfp8.quantized_specs(spec),
    )


@compiler.in_graph
def _dequantize(q: mxfp8.MXFP8, dtype: Any) -> Tensor:
    if not isinstance(q, mxfp8.MXFP8):
        return mxfp8.mxfp8_dequantize(q, dtype)  # raises
    framework, data = _described("mxfp8_dequantize", "q.data", q.data)
    _described("mxfp8_dequantize", "q.scales", q.scales)
    return compiler.ordered(
        "mxfp8_dequantize",
        lambda tensors, _: [mxfp8.mxfp8_dequantize(mxfp8.MXFP8(*tensors), dtype)],
        q,
        [data.like(dtype=float_dtype("mxfp8_dequantize: dtype", dtype, framework))],
    )[0]


def _described(op: str, name: str, tensor: Tensor) -> tuple[Framework, Spec]:
    try:
        framework, (spec,) = describe([name], [tensor])
    except TypeError as error:
        raise named(op, error) from None
    return framework, spec
