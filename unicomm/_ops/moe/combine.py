"""The op `moe_combine`: its checks and its gradient."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..._call.checks import require_dtype, require_shape
from ..._call.node import Node
from ..._call.plan import Plan
from ..._contracts.backend import Call, Runner
from ..._contracts.op import Checked, Gradients, Site, Tensors
from ..._contracts.spec import FLOAT32, Spec, Tensor, widened
from ..._registry.steps import Options, operand_options, portable
from .gradients import SPREAD, SPREAD_WEIGHTED
from .handle import Handle, routes_for
from .layouts import RowDims
from .on_handle import OnHandle, for_any_rows
from .params import flag
from .routes import Sum


class _Combine(OnHandle):
    name = "moe_combine"

    def bind(self, y: Tensor, weights: Tensor | None, bias: Tensor | None) -> Any:
        tensors = (y,) if weights is None else (y, weights)
        return (tensors, (False,)) if bias is None else ((*tensors, bias), (True,))

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        (biased,) = values
        return [*("y", "weights")[: count - biased], *["bias"] * biased]

    def check(self, site: Site, inputs: Sequence[Spec], biased: bool) -> Checked:
        y, weighted = inputs[0], len(inputs) - biased == 2
        require_dtype("y", y)
        expected = '[rows, H], or [experts, rows, H] in the "padded" layout'
        require_shape("y", y, len(y.shape) in (2, 3), expected)
        if weighted:
            weights, shape = inputs[1], (*y.shape[:-1], 1)
            require_dtype("weights", weights)
            require_shape("weights", weights, weights.shape == shape, str(list(shape)))
        if biased:
            bias, width = inputs[-1], y.shape[-1]
            require_dtype("bias", bias)
            fits = len(bias.shape) == 2 and bias.shape[1] == width
            require_shape("bias", bias, fits, f"[T, {width}]")
        text = y.text(0) + ", weighted" * weighted + ", biased" * biased
        return Checked([], {"biased": biased}, text)

    def _family(self, *values: Any) -> Hashable:
        return values

    def _resized(self, model: Call, inputs: Sequence[Spec], biased: bool) -> Checked | None:
        fits = not _is_weighted(model) or inputs[1].shape[0] == inputs[0].shape[0]
        return super()._resized(model, inputs) if fits else None

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        call, routes = plan.call, routes_for(plan, "y", handle)
        if (dims := call.inputs[0].shape[:-1]) != routes.dims:
            raise ValueError(
                f"y has {_count(dims)} rows, but the dispatch gave {_count(routes.dims)}"
            )
        if call.params["biased"] and (tokens := call.inputs[-1].shape[0]) != routes.tokens:
            raise ValueError(f"bias has {tokens} rows, but the dispatch had {routes.tokens} tokens")
        return handle._number

    def _late_outputs(self, call: Call, handle: Handle) -> Sequence[Spec]:
        y = call.inputs[0]
        return [Spec((handle._routing.tokens, y.shape[-1]), y.dtype, y.device)]

    def _traced_outputs(self, call: Call, sizes: tuple[int, RowDims] | None) -> Sequence[Spec]:
        y = call.inputs[0]
        return [y.like((sizes[0], y.shape[-1]))] if sizes else []

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[:2] if _is_weighted(call) else ()

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        grad_bias = [grads[0]] * node.call.params["biased"]
        if not saved:
            return [*SPREAD.follow(node, grads[0]), *grad_bias]
        if node.is_recorded:
            return [*_recorded_gradients(node, grads[0], *saved), *grad_bias]
        rows, *weights = SPREAD_WEIGHTED.follow(node, grads[0], *saved, node.needs[1])
        return [rows, *(weights or [None]), *grad_bias]


def _recorded_gradients(node: Node, grad: Tensor, y: Tensor, weights: Tensor) -> Gradients:
    """Those of a weighted combine, in operations that have derivatives."""
    framework, wide = node.call.framework, widened(node.call.inputs[0].dtype)
    (rows,), xp = SPREAD.follow(node, grad), framework.namespace
    rows, y, weights = (framework.cast(tensor, wide) for tensor in (rows, y, weights))

    def times(factor: Tensor) -> Tensor:
        # Unused rows may hold anything, and a zero gradient must stay zero there. One that only
        # happens to be zero still has a derivative.
        product = rows * factor
        return xp.where((rows == 0) & (product != 0), xp.full_like(rows, 0), product)

    return times(weights), xp.sum(times(y), -1)[..., None] if node.needs[1] else None


def _is_weighted(call: Call) -> bool:
    return bool(len(call.inputs) - call.params["biased"] == 2)


def _count(dims: RowDims) -> str:
    return " x ".join(map(str, dims))


class _ReturnAndSum:
    #: Given an output, it writes there instead of appending one.
    fills_outputs = True

    def __init__(self, call: Call) -> None:
        y, weighted, bias = call.inputs[0], _is_weighted(call), None
        dtypes = [y.dtype, *[FLOAT32] * weighted]
        if call.params["biased"]:
            bias = y.dtype if call.inputs[-1].dtype == y.dtype else widened(y.dtype)
            dtypes.append(bias)
        self._kind, self._cast = Sum(y, weighted, bias, call.deterministic), call.framework.cast
        self._casts_to = None if dtypes == [spec.dtype for spec in call.inputs] else dtypes

    def __call__(self, inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        *terms, handle = inputs
        if self._casts_to:
            terms = [*map(self._cast, terms, self._casts_to)]
        if outputs:
            handle._routing.total(self._kind, terms, outputs[0])
        else:
            outputs.append(handle._routing.total(self._kind, terms, None))


@operand_options("moe_combine")
def _layout_option(call: Call) -> Options:
    if len(call.inputs[0].shape) != 2:
        yield "layout", "padded"


portable("moe_combine", biased=flag(False))(for_any_rows(_ReturnAndSum))


@operand_options("moe_combine.backward")
def _weighted_option(call: Call) -> Options:
    if len(call.inputs) > 1:
        yield "weighted", True


@portable("moe_combine.backward")
@for_any_rows
def _spread_gradient(call: Call) -> Runner:
    specs = tuple(call.inputs)

    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        *tensors, handle = inputs
        if len(tensors) == 1:
            outputs += handle._routing.spread(specs, tensors, True)
        else:
            outputs += handle._routing.spread_weighted(*tensors, call.params["for_weights"])

    return run


COMBINE = _Combine()
