"""The op `moe_dispatch`: its checks, its gradient, and the choice of its routes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from ..._call.checks import keywords, require_choice, require_dtype, require_shape
from ..._call.node import Node
from ..._call.plan import Plan
from ..._contracts.arguments import integer
from ..._contracts.backend import Call, Runner
from ..._contracts.op import Checked, Gradients, Op, Site, Tensors, carries_gradient
from ..._contracts.params import Param
from ..._contracts.spec import INT32, INT64, Spec, Tensor
from ..._registry.steps import Options, operand_options, portable
from ..formats import QUANTIZABLE, QUANTS, Format, quantization
from ..params import one_of, spec_at
from . import payloads
from .gradients import RETURN_WITH_WEIGHTS
from .handle import Handle
from .ids import checked_ids, host_checks_ids
from .layouts import LAYOUTS, MAX_SLOTS, Layout, RowDims, dispatched_specs
from .loans import with_spares
from .on_handle import for_any_rows
from .params import PLACEMENT, flag, require_align, require_experts, require_spares
from .payloads import Form
from .routes_direct import DirectRoutes
from .routes_exchange import ExchangeRoutes

MAX_TOP_K = 256


class _Dispatch(Op):
    name = "moe_dispatch"
    twice_differentiable = True

    def bind(self, *args: Any) -> Any:
        x, ids, weights, experts, layout, quant, limit, align, zero_fill, presum, spares = args
        (first, *others), form = payloads.unpack(x)
        if not type(experts) is type(align) is type(spares) is int:
            experts, align = integer("num_experts", experts), integer("align", align)
            spares = integer("spare_experts", spares)
        if limit is not None and type(limit) is not int:
            limit = integer("max_tokens", limit)
        options = bool(zero_fill), bool(presum), spares
        values = form, experts, layout, quant, limit, align, *options
        return (first, ids, weights, *others), values

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        first, *others = payloads.names(count - 2, values[0])
        return first, "topk_ids", "topk_weights", *others

    def check(
        self,
        site: Site,
        inputs: Sequence[Spec],
        form: Form,
        experts: int,
        layout: str,
        quant: str | None,
        max_tokens: int | None,
        align: int,
        zero_fill: bool,
        presum: bool,
        spares: int,
    ) -> Checked:
        x, ids, weights, *others = inputs
        require_choice("layout", layout, LAYOUTS)
        require_choice("quant", quant, QUANTS)
        tokens = payloads.require_tokens([x, *others], form)
        fits = len(ids.shape) == 2 and ids.shape[0] == tokens and ids.shape[1] <= MAX_TOP_K
        require_shape("topk_ids", ids, fits, f"[{tokens}, K] with K at most {MAX_TOP_K}")
        require_shape("topk_weights", weights, weights.shape == ids.shape, str(list(ids.shape)))
        require_dtype("topk_ids", ids, [INT32, INT64])
        require_dtype("topk_weights", weights)
        if quant is not None:
            if form is not None:
                raise TypeError(
                    f"x is {payloads.text([x, *others], form)}, but quant needs a tensor"
                )
            require_dtype("x", x, QUANTIZABLE, " with quant")
        require_experts(experts, site.size)
        require_align(align, layout)
        require_spares(spares, experts, site.size, layout)
        _require_room(tokens, max_tokens, layout)
        top_k = ids.shape[1]

        params: dict[str, Any] = {
            "num_experts": experts,
            "layout": layout,
            "quant": quant,
            "max_tokens": max_tokens,
        }
        unusual = keywords(align=None if align == 1 else align, zero_fill=zero_fill and None)
        unusual += keywords(presum=presum or None, spare_experts=spares or None)
        text = f"{payloads.text([x, *others], form)}, K={top_k}{keywords(**params)}{unusual}"
        params.update(align=align, zero_fill=zero_fill, presum=presum, spare_experts=spares)
        _require_int32_numbers(Layout.given(params, site.size, top_k), tokens, max_tokens)
        if form is not None:
            params["form"] = form
        return Checked([], params, text)

    def _family(self, *values: Any) -> Hashable:
        return values

    def _resized(self, model: Call, inputs: Sequence[Spec], *values: Any) -> Checked | None:
        (tokens, top_k), params = inputs[1].shape, model.params
        if (most := params["max_tokens"]) is None:  # this errs on the safe side
            most = (MAX_SLOTS - 2 * params["align"] * params["num_experts"]) // model.size
            most //= max(top_k, 1)
        fits = tokens <= most and payloads.have_equal_rows(inputs)
        return super()._resized(model, inputs) if fits else None

    def admit(self, plan: Plan, tensors: Tensors, handle: Handle) -> int:
        group = handle._group = plan.group
        handle._number = group._owner.count_calls() + 1
        if host_checks_ids(plan.call):
            handle._ids = checked_ids(plan.call, plan.framework.dense(tensors[1]))
        return 0

    def _traced_outputs(self, call: Call, sizes: None) -> Sequence[Spec]:
        limit = call.params["max_tokens"]
        return [] if limit is None else dispatched_specs(call, Layout.of(call).worst_case(limit))

    def _traced_sizes(self, args: tuple[Any, ...], result: Any) -> tuple[int, RowDims]:
        """From the ids, as given and as delivered."""
        return args[1].shape[0], tuple(result[1].shape[:-1])

    def result(self, call: Call, outputs: Tensors) -> Any:
        *rows, ids, weights, counts = outputs
        return payloads.pack(rows, _form_of_rows(call)), ids, weights, counts

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        is_data_or_scales = index < 2 and isinstance(_form_of_rows(call), Format)
        return carries_gradient(output) and not is_data_or_scales

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        *rows, _, weights, _ = grads
        # What travels must not depend on `needs`, which can differ on a rank with no tokens.
        weights, *tokens = RETURN_WITH_WEIGHTS.follow(node, weights, *payloads.present(rows))
        first, *others = payloads.in_place_of(rows[: len(node.call.inputs) - 2], tokens)
        return first, None, weights, *others


def _form_of_rows(call: Call) -> Form:
    quant = call.params["quant"] and quantization(call.params["quant"])
    return quant.format if quant else call.params.get("form")


def _require_room(tokens: int, max_tokens: int | None, layout: str) -> None:
    if max_tokens is None:
        if layout == "padded":
            raise ValueError('the "padded" layout needs max_tokens')
    elif tokens > max_tokens:
        raise ValueError(f"x has {tokens} tokens, more than max_tokens={max_tokens}")


def _require_int32_numbers(layout: Layout, tokens: int, max_tokens: int | None) -> None:
    most = max_tokens or tokens
    slots = most * layout.ranks * max(layout.top_k, 1)
    rows = max(math.prod(layout.worst_case(most)), layout.align)
    if slots <= MAX_SLOTS and rows <= MAX_SLOTS:
        return
    count = f"max_tokens={max_tokens}" if max_tokens else f"{tokens} tokens"
    if slots > MAX_SLOTS:
        cause = f"{count}, K={layout.top_k} and {layout.ranks} ranks make {slots} slots"
    else:
        option = 'the "padded" layout' if layout.name == "padded" else f"align={layout.align}"
        cause = f"{count} and {option} make {rows} rows"
    raise ValueError(f"{cause}, above the limit of {MAX_SLOTS}")


def _check_max_tokens(max_tokens: Any, step: Call) -> int | None:
    limit = None if max_tokens is None else integer("max_tokens", max_tokens)
    _require_room(spec_at(step.inputs, 0, "inputs").shape[0], limit, step.params["layout"])
    return limit


def _check_spares(spares: Any, step: Call) -> int:
    count, params = integer("spare_experts", spares), step.params
    require_spares(count, params["num_experts"], step.size, params["layout"])
    return count


PARAMS = {
    **PLACEMENT,
    "quant": one_of("quant", QUANTS),
    "max_tokens": Param(None, _check_max_tokens),
    "zero_fill": flag(True),
    "presum": flag(False),
    "spare_experts": Param(0, _check_spares),
}


@operand_options("moe_dispatch")
def _payloads_option(call: Call) -> Options:
    if len(call.inputs) > 3 or len(call.inputs[0].shape) != 2:
        yield "any_x", True


@portable("moe_dispatch", **PARAMS)
def route_and_send(call: Call) -> Runner:
    send = DirectRoutes.plan(call) or ExchangeRoutes.plan(call)
    return with_spares(call, send) if call.params["spare_experts"] else send


@portable("moe_dispatch.backward")
@for_any_rows
def _return_gradients(call: Call) -> Runner:
    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        weights, *rows, handle = inputs
        outputs.append(handle._routing.return_weights(weights))
        outputs += (handle._routing.return_gradient(grad, call.deterministic) for grad in rows)

    return run


DISPATCH = _Dispatch()
