"""Any op under torch.compile: a call is one ordered step of the graph, and its gradient another.

These are the functions that dynamo traces. Only it imports this module; see redirects.py.
"""

from __future__ import annotations

from collections.abc import Callable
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
from .._ops import send_recv
from .._ops.formats import Format, fp8, mxfp8
from .compiler import compiler
from .escapes import break_graph, object_at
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
    kind_id = id(type(state))
    if (ticket := getattr(state, "_ticket", None)) is not None:
        if _group_id(state._group) != group_id:
            break_graph("its handle is from a dispatch on another group")
        return _record(id(op), group_id, args, out, kind_id, ticket, state._tokens, state._dims)[0]
    result, own = _record(id(op), group_id, args, out, kind_id, None)
    # Only a dispatch gets here. Its ids, as given and as delivered, size the calls on its handle.
    state._group, state._ticket = group, own
    state._tokens, state._dims = args[1].shape[0], tuple(result[1].shape[:-1])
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
    tokens: int | None = None,
    dims: tuple[int, ...] | None = None,
) -> tuple[Any, Tensor]:
    """The call's result, and its ticket if it has made a state of the given kind."""
    op, group = object_at(op_id), object_at(group_id)
    try:
        tensors, values = op.bind(*args)
        framework, inputs = describe(op.operand_names(len(tensors), *values), tensors, group)
        bound = BoundOp(op, group, values, framework)
        call = bound.call(inputs)
        outputs = call.outputs if kind_id is None else fixed_outputs(call, tokens, dims)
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

    steps = Steps(bound, call, outputs, kind_id and object_at(kind_id), ticket)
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
    group, nothing = object_at(group_id), spec.like([0], UINT8)

    def step(tensors: Tensors, shapes: object) -> Tensors:
        send_recv.send(tensors[0], dst, group=group)
        return [framework.empty(nothing)]

    return compiler.ordered("send", step, [x], [nothing])[0]


@compiler.in_graph
def _recv(out: Tensor, src: int, group_id: int) -> Tensor:
    framework, spec = _described("recv", "out", out)
    group = object_at(group_id)
    try:
        require_distinct_elements("out", framework, out)
    except ValueError as error:
        raise named("recv", error) from None

    def step(tensors: Tensors, shapes: object) -> Tensors:
        return [send_recv.recv(framework.empty(framework.spec(tensors[0])), src, group=group)]

    compiler.write(out, *compiler.ordered("recv", step, [out], [spec]))
    return out


@compiler.in_graph
def _mxfp8_quantize(x: Tensor, rounding: str) -> Tensors:
    return _quantize(mxfp8.mxfp8_quantize, mxfp8.FORMAT, x, rounding=rounding)


@compiler.in_graph
def _mxfp8_dequantize(q: mxfp8.MXFP8, dtype: Any) -> Tensor:
    return _dequantize(mxfp8.mxfp8_dequantize, mxfp8.FORMAT, q, dtype)


@compiler.in_graph
def _fp8_quantize(x: Tensor, power_of_two: bool) -> Tensors:
    return _quantize(fp8.fp8_quantize, fp8.FORMAT, x, power_of_two=power_of_two)


@compiler.in_graph
def _fp8_dequantize(q: fp8.FP8, dtype: Any) -> Tensor:
    return _dequantize(fp8.fp8_dequantize, fp8.FORMAT, q, dtype)


def _quantize(eager: Callable[..., Any], format: Format, x: Tensor, **options: Any) -> Tensors:
    name = eager.__name__
    _, spec = _described(name, "x", x)
    require_shape(f"{name}: x", spec, len(spec.shape) > 0, "[..., K]")
    return compiler.ordered(
        name, lambda tensors, _: eager(tensors[0], **options), [x], format.specs(spec)
    )


def _dequantize(eager: Callable[..., Any], format: Format, q: Any, dtype: Any) -> Tensor:
    if not isinstance(q, format.pair):
        return eager(q, dtype)  # raises
    name = eager.__name__
    framework, data = _described(name, "q.data", q.data)
    _described(name, "q.scales", q.scales)
    return compiler.ordered(
        name,
        lambda tensors, _: [eager(format.pair(*tensors), dtype)],
        q,
        [data.like(dtype=float_dtype(f"{name}: dtype", dtype, framework))],
    )[0]


def _described(op: str, name: str, tensor: Tensor) -> tuple[Framework, Spec]:
    try:
        framework, (spec,) = describe([name], [tensor])
    except TypeError as error:
        raise named(op, error) from None
    return framework, spec
