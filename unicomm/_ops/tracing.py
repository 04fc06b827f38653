"""Any op under torch.compile: a call is one ordered step of the graph, and its gradient another.

`Op.check` gives the steps' shapes, which may be symbolic. When the graph runs, they make the usual
eager call and run `Op.backward`, so a compiled rank and an eager one can share a group.
Only dynamo imports this module; see diversions.py.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unicomm_torch import _compile as compiler

from .. import _join
from .._backend import Call
from .._framework import Framework
from .._group import Group
from .._spec import CPU, INT64, UINT8, Spec, Tensor
from . import base, messages, mxfp8
from .base import TICKETED, Checked, Gradients, Node, Op, Plan, Site, Tensors, named
from .checks import describe, float_dtype, require_shape
from .diversions import DIVERTED
from .outputs import _targets, require_distinct_elements, require_target
from .tracing_moe import fixed_outputs

#: A step's last result when a later step refers to it: its number among the group's calls.
#: A state that the step has made, such as a MoE handle, is kept for as long as the ticket lives.
_TICKET = Spec((1,), INT64, CPU)

for _function in DIVERTED:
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
    identity: int = _resolve(group)
    if group is None:  # reading this makes dynamo compile again once that group has closed
        world: Any = _join._world
        assert (id(world), world._ended) == (identity, None)
    return identity


def _require_no_array(operand: Any) -> None:
    """Dynamo would pass it off as a tensor."""
    for part in operand if isinstance(operand, (tuple, list)) else [operand]:
        if isinstance(part, np.ndarray):
            _break("it is given a NumPy array")


@compiler.constant
def _resolve(group: Any) -> int:
    """Joins or adopts for real."""
    return id(_join.resolve(group))


@compiler.in_graph
def _break(reason: str) -> None:
    raise compiler.GraphBreak(f"a unicomm call cannot be traced: {reason}")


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
        fixed = _Fixed(op, group, values, framework)
        call = fixed.call(inputs)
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
            group._monitor.refuse(op.name, error)
        raise named(op.name, error) from None

    steps = _Steps(fixed, call, outputs, kind_id and _object(kind_id), ticket)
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
        messages.send(tensors[0], dst, group=group)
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
        return [messages.recv(framework.empty(framework.spec(tensors[0])), src, group=group)]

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


class _Fixed(Op):
    """An op with its group and values filled in, whose result is all of its outputs."""

    differentiable = False

    def __init__(self, op: Op, group: Group, values: tuple[Any, ...], framework: Framework) -> None:
        self.op, self.group, self.values, self.framework = op, group, values, framework
        self.name, self.takes_strides = op.name, op.takes_strides

    def call(self, inputs: Sequence[Spec]) -> Call:
        group = self.group
        checked = self.check(Site(group.rank, group.size, self.framework), inputs)
        return group._planner.call(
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


class _Steps:
    """A call as it is traced: a GradientNode. Its steps outlive it, and keep nothing symbolic."""

    def __init__(
        self, fixed: _Fixed, call: Call, outputs: Sequence[Spec], kind: Any, ticket: Tensor
    ) -> None:
        self.name, self._fixed, self._call, self._outputs = fixed.name, fixed, call, outputs
        self._kind, self._tickets = kind, [] if ticket is None else [ticket]
        self._moving = [fixed.op.has_gradient(call, *output) for output in enumerate(outputs)]

    def run(self, inputs: Tensors, numbered: bool) -> Tensors:
        step = functools.partial(_forward, self._fixed, self._kind, bool(self._tickets), numbered)
        results = [*self._outputs, *[_TICKET] * numbered]
        return compiler.ordered(self.name, step, [*inputs, *self._tickets], results)

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        *outputs, ticket = results = self.run(inputs, numbered=True)
        saved = self._fixed.op.saved(self._call, inputs, outputs)
        return results, [ticket, *(self._tickets or [ticket]), *saved]

    def constants(self, outputs: Tensors) -> list[Tensor]:
        return [t for t, moves in zip(outputs, [*self._moving, False], strict=True) if not moves]

    def backward(self, saved: Tensors, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        fixed, inputs = self._fixed, self._call.inputs
        # An output that this rank's loss ignores may count in another's: its zeros must travel.
        whole = [
            compiler.zeros(spec) if grad is None else grad
            for grad, spec, moves in zip(grads, self._outputs, self._moving, strict=False)
            if moves
        ]
        kinds = tuple(spec.like(()) for spec in inputs)
        step = functools.partial(_backward, fixed, bool(self._kind), kinds, self._moving, needs)
        wanted = [spec for spec, needed in zip(inputs, needs, strict=True) if needed]
        shapes = [spec.shape for spec in inputs]
        name = f"{self.name}_backward"
        results = iter(compiler.ordered(name, step, [*saved, *whole], wanted, shapes))
        return [next(results) if needed else None for needed in needs]


def _forward(
    fixed: _Fixed, kind: Any, refers: bool, numbered: bool, tensors: Tensors, shapes: object
) -> Tensors:
    group = fixed.group
    if not (kind or numbered):
        return base.run(fixed, group, tuple(tensors))  # type: ignore[no-any-return]
    state = TICKETED[group, tensors[-1].item()] if refers else kind and kind()
    with group._lock:
        outputs = base.run(fixed, group, tuple(tensors[: len(tensors) - refers]), state=state)
        number = group._monitor.calls
    if not numbered:
        return outputs  # type: ignore[no-any-return]
    ticket = fixed.framework.from_ints([number], CPU)
    if kind and not refers:
        TICKETED[group, number] = state
        compiler.when_freed(ticket, lambda: TICKETED.pop((group, number)))
    return [*outputs, ticket]


def _backward(
    fixed: _Fixed,
    has_state: bool,
    kinds: Sequence[Spec],
    moving: Sequence[bool],
    needs: Sequence[bool],
    tensors: Tensors,
    shapes: Sequence[Sequence[int]],
) -> Tensors:
    group, framework = fixed.group, fixed.framework
    inputs = tuple(map(Spec.like, kinds, shapes))
    call = group._plans.get((fixed, inputs))
    call = call or base.remember(group, (fixed, inputs), fixed.call(inputs))
    first = len(tensors) - sum(moving)
    (ticket, origin, *saved), given = tensors[:first], iter(tensors[first:])
    state = TICKETED[group, origin.item()] if has_state else None
    node = _Revived(fixed.op, group, call, state, ticket.item())
    grads = node._propagate(saved, [next(given) if moves else None for moves in moving], needs)
    wanted = (
        framework.zeros(spec) if grad is None else grad
        for grad, spec, needed in zip(grads, inputs, needs, strict=True)
        if needed
    )
    return compiler.owned([*wanted], tensors)


class _Revived(Node):
    """A node for the backward pass alone."""

    def __init__(self, op: Op, group: Group, call: Call, state: Any, number: int) -> None:
        self._op, self.group, self.call, self.state = op, group, call, state
        self.name, self._journal, self._number = op.name, group._monitor.journal, number


def _described(op: str, name: str, tensor: Tensor) -> tuple[Framework, Spec]:
    try:
        framework, (spec,) = describe([name], [tensor])
    except TypeError as error:
        raise named(op, error) from None
    return framework, spec


def _object(identity: int) -> Any:
    """The object with this id. Dynamo drops a graph when such an object dies."""
    return ctypes.cast(identity, ctypes.py_object).value
