"""The "padded" layout as batched GEMMs and DeepEP's low-latency mode want it.

They are ops of their own so that a backend can do each in one launch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..._call.checks import require_dtype, require_shape
from ..._call.plan import Plan
from ..._call.run import run
from ..._contracts.backend import Call, Runner
from ..._contracts.framework import Framework
from ..._contracts.op import Checked, Op, Site, Tensors
from ..._contracts.spec import FLOAT32, INT32, INT64, Spec, Tensor
from ..._registry.steps import portable
from .dispatch import PARAMS, _Dispatch, route_and_send
from .handle import Handle, routes_for
from .ids import without_repeats
from .routes import Routes, Sum
from .routes_direct import DirectRoutes


def moe_dispatch_batched(
    x: Tensor,
    topk_ids: Tensor,
    unused: Tensor,
    num_experts: int,
    quant: str | None,
    max_tokens: int,
    group: Any,
) -> tuple[Tensors, Handle]:
    """DeepEP's low-latency dispatch: the "padded" layout, without `zero_fill` or a gradient.

    `unused` stands for the weights. A token gets one row for an expert that it names several times.

    It gives the rows, their scales as `[L, blocks, W * max_tokens]` if `quant` is an FP8, and int32
    counts.
    """
    handle = Handle()
    args = x, topk_ids, unused, num_experts, "padded", quant, max_tokens, 1, False, False, 0
    return run(_DISPATCH, group, args, None, handle), handle


def moe_combine_batched(
    y: Tensor, topk_ids: Tensor, topk_weights: Tensor, handle: Handle, out: Tensor | None = None
) -> Tensor:
    """A combine in the "padded" layout, with the `[T, K]` weights of this rank's own tokens.

    A row's weight is the sum of those of the slots that name its expert.
    """
    return run(_COMBINE, handle._group, (y, topk_ids, topk_weights), out, handle)


class _DispatchBatched(_Dispatch):
    name = "moe_dispatch_batched"
    differentiable = False

    def _traced_outputs(self, call: Call, sizes: None) -> Sequence[Spec]:
        return []

    def result(self, call: Call, outputs: Tensors) -> Any:
        *rows, _, _, counts = outputs
        return *rows, counts


class _CombineBatched(Op):
    name = "moe_combine_batched"
    differentiable = False

    def bind(self, *tensors: Tensor) -> Any:
        return tensors, ()

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return "y", "topk_ids", "topk_weights"

    def check(self, site: Site, inputs: Sequence[Spec]) -> Checked:
        y, ids, weights = inputs
        require_dtype("y", y)
        require_shape("y", y, len(y.shape) == 3, "[experts, rows, H]")
        require_dtype("topk_ids", ids, [INT32, INT64])
        require_dtype("topk_weights", weights)
        require_shape("topk_weights", weights, weights.shape == ids.shape, str(list(ids.shape)))
        return Checked([], {}, f"{y}, {ids.text(0)}")

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        (y, ids, _), routes = plan.call.inputs, routes_for(plan, "y", handle)
        if y.shape[:-1] != routes.dims:
            raise ValueError(f"y is {y}, but the dispatch gave {list(routes.dims)} rows")
        if ids.shape != (sent := routes.call.inputs[1].shape):
            raise ValueError(f"topk_ids is {ids}, but those of the dispatch were {list(sent)}")
        return handle._number

    def _late_outputs(self, call: Call, handle: Handle) -> Sequence[Spec]:
        y, ids, _ = call.inputs
        return [y.like((ids.shape[0], y.shape[-1]))]


@portable("moe_dispatch_batched", **PARAMS)
def _send_batches(call: Call) -> Runner:
    if direct := DirectRoutes.plan(call, batched=True):
        return direct
    send, framework = route_and_send(call), call.framework

    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        x, ids, *others = inputs
        send([x, without_repeats(call, ids), *others], outputs)
        if call.params["quant"]:
            outputs[1] = framework.dense(framework.namespace.moveaxis(outputs[1], 2, 1))
        outputs[-1] = framework.cast(outputs[-1], INT32)

    return run


class _WeighAndSum:
    #: Given an output, it writes there instead of appending one.
    fills_outputs = True

    def __init__(self, call: Call) -> None:
        y, self._ids, _ = call.inputs
        self._framework, self._kind = call.framework, Sum(y, True, None, call.deterministic)

    def __call__(self, inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        y, ids, weights, handle = inputs
        routes, out = handle._routing, outputs[0] if outputs else None
        weights = self._framework.cast(weights, FLOAT32)
        total = routes.combine_by_slot(self._kind, (y, ids, weights), out)
        if total is None:
            total = routes.combine(self._kind, (y, self._row_weights(routes, ids, weights)), out)
        outputs[:] = [total]

    def _row_weights(self, routes: Routes, ids: Tensor, weights: Tensor) -> Tensor:
        """Each row gets all of its token's slots, and picks its own."""
        framework, specs = self._framework, (self._ids, self._ids.like(dtype=FLOAT32))
        ids, weights = routes.spread(specs, (ids, weights), False)
        column = self._ids.like((routes.dims[0], 1, 1))
        experts, zero = _experts_and_zero(framework, column, routes.call.rank)
        picked = framework.namespace.sum(
            framework.namespace.where(ids == experts, weights, zero), -1
        )
        return framework.reshape(picked, (*routes.dims, 1))


@functools.cache  # for good, as a graph may read them at any later time
def _experts_and_zero(framework: Framework, column: Spec, rank: int) -> tuple[Tensor, Tensor]:
    first = rank * column.numel
    experts = framework.from_ints(range(first, first + column.numel), column.device)
    zero = framework.zeros(column.like([1], FLOAT32))
    experts = framework.reshape(framework.cast(experts, column.dtype), column.shape)
    experts.tolist()  # they are complete before another stream uses them
    return experts, zero


portable("moe_combine_batched")(_WeighAndSum)

_DISPATCH, _COMBINE = _DispatchBatched(), _CombineBatched()
