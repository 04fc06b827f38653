"""Mixture of experts: sending tokens to their experts, and summing what comes back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..._contracts.arguments import integer
from ..._contracts.backend import Call, Runner
from ..._contracts.errors import CommError
from ..._contracts.kernels import Cell, Kernels
from ..._contracts.op import Checked, Gradients, Op, Site, Tensors
from ..._contracts.params import Param
from ..._contracts.spec import CPU, FLOAT32, INT32, INT64, Spec, Tensor, widened
from ..._engine.checks import (
    keywords,
    require_choice,
    require_dtype,
    require_same_place,
    require_shape,
)
from ..._engine.node import Node, summed
from ..._engine.plan import Plan
from ..._engine.run import run
from ..._groups.group import Group
from ..._registry.steps import portable
from .. import mxfp8
from ..mxfp8 import MXFP8
from ..params import one_of, spec_at
from .routes import LAYOUTS, MAX_SLOTS, Routes
from .routes_direct import DirectRoutes
from .routes_exchange import ExchangeRoutes

MAX_EXPERTS = 65536
MAX_TOP_K = 256
_QUANTS = (None, "mxfp8")

_stray_cells: WeakKeyDictionary[Group, dict[tuple[Kernels, bool], Cell]] = WeakKeyDictionary()


class Handle:
    """Where one dispatch sent its tokens. It has no public fields."""

    _group: Group
    #: The dispatch's number among the group's calls.
    _number: int
    #: An int32 copy of the ids, which the caller is free to change.
    _ids: Tensor
    _routing: Routes


class Dispatched(NamedTuple):
    """What `moe_dispatch` delivers to this rank's experts."""

    #: `[rows, H]`, or an MXFP8 of that shape.
    x: Any
    #: Local expert numbers: `[rows, 1]`, or `[rows, K]` in the "rank" layout.
    topk_ids: Tensor
    #: float32, shaped like `topk_ids`.
    topk_weights: Tensor
    #: int64 `[num_experts / W]`, counting slots.
    tokens_per_expert: Tensor
    handle: Handle


def moe_dispatch(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    layout: str = "expert",
    quant: str | None = None,
    max_tokens: int | None = None,
    *,
    group: Any = None,
) -> Dispatched:
    """Sends each of the `[T, H]` tokens to the ranks that hold its `[T, K]` experts.

    Expert e lives on rank `e // (num_experts / W)`, and id -1 is an unused slot. The "expert"
    layout has a row for each slot, sorted by local expert, source rank, token and slot. The "rank"
    layout has a row for each token with an expert here, sorted by source rank and token.
    `max_tokens` fixes the shapes at their worst case, so that a device never waits for the host.
    """
    handle = Handle()
    args = (x, topk_ids, topk_weights, num_experts, layout, quant, max_tokens)
    *rows, ids, weights, counts = run(_DISPATCH, group, args, state=handle)
    return Dispatched(MXFP8(*rows) if quant else rows[0], ids, weights, counts, handle)


def moe_combine(y: Tensor, handle: Handle, *, weights: Tensor | None = None) -> Tensor:
    """For each token of the dispatch, the float32 sum of its rows of `y`, as `[T, H']`.

    Each row is first multiplied by its entry of the `[rows, 1]` `weights`, if given.
    """
    if not isinstance(handle, Handle):
        raise TypeError(
            f"moe_combine: handle must come from moe_dispatch, not be {type(handle).__name__}"
        )
    return run(_COMBINE, handle._group, (y,) if weights is None else (y, weights), state=handle)


class _Dispatch(Op):
    name = "moe_dispatch"
    operands = ("x", "topk_ids", "topk_weights")

    def bind(self, *args: Any) -> Any:
        experts, layout, quant, limit = args[3:]
        limit = None if limit is None else integer("max_tokens", limit)
        return args[:3], (integer("num_experts", experts), layout, quant, limit)

    def check(
        self,
        site: Site,
        inputs: Sequence[Spec],
        experts: int,
        layout: str,
        quant: str | None,
        max_tokens: int | None,
    ) -> Checked:
        x, ids, weights = inputs
        require_choice("layout", layout, LAYOUTS)
        require_choice("quant", quant, _QUANTS)
        require_shape("x", x, len(x.shape) == 2, "[T, H]")
        tokens = x.shape[0]
        fits = len(ids.shape) == 2 and ids.shape[0] == tokens and ids.shape[1] <= MAX_TOP_K
        require_shape("topk_ids", ids, fits, f"[{tokens}, K] with K at most {MAX_TOP_K}")
        require_shape("topk_weights", weights, weights.shape == ids.shape, str(list(ids.shape)))
        require_dtype("topk_ids", ids, [INT32, INT64])
        require_dtype("topk_weights", weights)
        if quant:
            require_dtype("x", x, mxfp8.QUANTIZABLE, " with quant")
        _require_experts(experts, site.size)
        _require_room(tokens, max_tokens)
        slots = (max_tokens or tokens) * site.size * max(ids.shape[1], 1)
        if slots > MAX_SLOTS:
            count = f"max_tokens={max_tokens}" if max_tokens else f"{tokens} tokens"
            raise ValueError(
                f"{count}, K={ids.shape[1]} and {site.size} ranks make {slots} slots, "
                f"above the limit of {MAX_SLOTS}"
            )
        params = {
            "num_experts": experts,
            "layout": layout,
            "quant": quant,
            "max_tokens": max_tokens,
        }
        return Checked([], params, f"{x.text(0)}, K={ids.shape[1]}{keywords(**params)}")

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        call, group, framework = plan.call, plan.group, plan.framework
        experts, kernels = call.params["num_experts"], call.kernels
        waits = call.params["max_tokens"] is None or call.device == CPU
        stray = _stray_cell(group, call, waits)
        handle._group, handle._number = group, group._owner.monitor.calls + 1
        handle._ids = framework.empty(call.inputs[1].like(dtype=INT32))
        kernels.narrow_ids(framework.dense(tensors[1]), experts, handle._ids, stray)
        if waits:
            kernels.synchronize()
            if found := stray.host.value:
                kernels.clear(stray)
                group._owner.monitor.check()  # ids from a device that gave up are garbage
                raise ValueError(
                    f"topk_ids holds {found}, but with num_experts={experts} "
                    f"an id must be -1 to {experts - 1}"
                )
        return 0

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        # What travels must not depend on `needs`, which can differ on a rank with no tokens.
        moving = (grads[-2],) if grads[0] is None else (grads[-2], grads[0])
        grad_weights, *grad_x = run(_DISPATCH_BACKWARD, node.group, moving, state=node.state)
        return grad_x[0] if grad_x else None, None, grad_weights


def _require_experts(experts: int, size: int) -> None:
    if not 0 < experts <= MAX_EXPERTS:
        raise ValueError(f"num_experts must be 1 to {MAX_EXPERTS}, not {experts}")
    if experts % size:
        raise ValueError(f"num_experts={experts} is not divisible by the {size} ranks")


def _require_room(tokens: int, max_tokens: int | None) -> None:
    if max_tokens is not None and tokens > max_tokens:
        raise ValueError(f"x has {tokens} tokens, more than max_tokens={max_tokens}")


def _check_num_experts(experts: Any, step: Call) -> int:
    _require_experts(count := integer("num_experts", experts), step.size)
    return count


def _check_max_tokens(max_tokens: Any, step: Call) -> int | None:
    limit = None if max_tokens is None else integer("max_tokens", max_tokens)
    _require_room(spec_at(step.inputs, 0, "inputs").shape[0], limit)
    return limit


def _stray_cell(group: Group, call: Call, waits: bool) -> Cell:
    """Where a kernel leaves an id out of range. If no call waits for it, the group fails."""
    key = call.kernels, waits  # a cell belongs to the kernels that made it
    cells = _stray_cells.setdefault(group, {})
    if key not in cells:
        cell = cells[key] = call.kernels.cell()

        def fault() -> CommError | None:
            message = f"moe_dispatch: rank {call.rank}'s topk_ids held {cell.host.value}"
            return CommError(f"{message}, which is no expert", [call.rank]) if cell.host else None

        if not waits:
            group._owner.monitor.supervise(fault)
    return cells[key]


@portable(
    "moe_dispatch",
    num_experts=Param(check=_check_num_experts),
    layout=one_of("layout", LAYOUTS),
    quant=one_of("quant", _QUANTS),
    max_tokens=Param(None, _check_max_tokens),
)
def _route_and_send(call: Call) -> Runner:
    framework, make_routes = call.framework, DirectRoutes.plan(call) or ExchangeRoutes.plan(call)

    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        x, _, weights, handle = inputs
        routing = handle._routing = make_routes(handle._ids, handle._group._owner.monitor.check)
        *rows, ids, weights, counts = routing.dispatch(x, framework.cast(weights, FLOAT32))
        outputs += *rows, framework.cast(ids, call.inputs[1].dtype), weights, counts

    return run


class _OnHandle(Op):
    """An op that moves rows along the routes of an earlier dispatch."""

    def bind(self, *tensors: Tensor) -> Any:
        return tensors, ()

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return self.operands[:count]

    def check(self, site: Site, inputs: Sequence[Spec]) -> Checked:
        return Checked([], {}, ", ".join(spec.text(0) for spec in inputs))

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        return handle._number

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs


class _Combine(_OnHandle):
    name = "moe_combine"
    operands = ("y", "weights")

    def check(self, site: Site, inputs: Sequence[Spec]) -> Checked:
        y, *weights = inputs
        require_dtype("y", y)
        require_shape("y", y, len(y.shape) == 2, "[rows, H]")
        for spec in weights:
            require_dtype("weights", spec)
            require_shape("weights", spec, spec.shape == (y.shape[0], 1), f"[{y.shape[0]}, 1]")
        return Checked([], {}, y.text(0) + ", weighted" * len(weights))

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        routing, y = handle._routing, plan.call.inputs[0]
        origin = routing.call
        require_same_place(
            "y", plan.framework, y, "the dispatch", origin.framework, origin.inputs[0]
        )
        if y.shape[0] != routing.rows:
            raise ValueError(f"y has {y.shape[0]} rows, but the dispatch gave {routing.rows}")
        return handle._number

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs[0]

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs if len(inputs) == 2 else ()

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        (rows,) = run(_COMBINE_BACKWARD, node.group, (grads[0],), state=node.state)
        if not saved:
            return [rows]
        framework, wide = node.call.framework, widened(node.call.inputs[0].dtype)
        rows, y, weights = (framework.cast(tensor, wide) for tensor in (rows, *saved))
        if not node.needs[1]:
            return rows * weights, None
        # Padding rows of y may hold anything, and a zero gradient must stay zero there.
        xp, zeros = framework.namespace, framework.namespace.full_like(rows, 0)
        return rows * weights, xp.sum(xp.where(rows == 0, zeros, rows * y), -1)[..., None]


class _DispatchBackward(_OnHandle):
    name = "moe_dispatch.backward"
    operands = ("the gradient of topk_weights", "the gradient of x")


class _CombineBackward(_OnHandle):
    name = "moe_combine.backward"
    operands = ("the gradient",)


@portable("moe_combine")
def _return_and_sum(call: Call) -> Runner:
    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        y, *weights, handle = inputs
        wide = call.framework.cast(weights[0], FLOAT32) if weights else None
        outputs.append(handle._routing.combine(y, wide))

    return run


@portable("moe_dispatch.backward")
def _return_gradients(call: Call) -> Runner:
    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        grad_weights, *grad_rows, handle = inputs
        outputs.append(handle._routing.return_weights(grad_weights))
        combine = functools.partial(handle._routing.combine, weights=None)
        outputs += (summed(call.framework, combine, rows) for rows in grad_rows)

    return run


@portable("moe_combine.backward")
def _spread_gradient(call: Call) -> Runner:
    return lambda inputs, outputs: outputs.append(inputs[1]._routing.spread(inputs[0]))


_DISPATCH, _COMBINE = _Dispatch(), _Combine()
_DISPATCH_BACKWARD, _COMBINE_BACKWARD = _DispatchBackward(), _CombineBackward()
