"""The portable form of `moe_mlp`, forward and backward.

The routing weights multiply the activation, which is narrower than a token. So the combine is a
plain sum, and its gradient needs no saved rows. Of all rows, only `hidden` is saved: the backward
pass sends the tokens again, and recomputes the activation in the pass that finds its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..._contracts.backend import Call, Runner
from ..._contracts.op import Tensors
from ..._contracts.spec import Tensor
from .expert_gemms import ExpertGemms, Gemm, Memory, Stack, expert_gemms, grouped_gemm_for
from .handle import Handle
from .routes import Routes, Sum

#: A rank that is within so many percent of the mean keeps its experts. Chance alone makes routing
#: that uneven, and moving an expert's weights three times would cost more than it saves.
SLACK = 2
#: Staging fewer bytes of rows costs the device less time than mapped memory costs the host.
_LEAST_SHARED_BYTES = 16 << 20


class Kept:
    """What a forward pass leaves for its backward pass, beside the saved tensors."""

    handle: Handle
    #: Each row's routing weight.
    weights: Tensor
    gemms: ExpertGemms
    shared_memory: Memory


def dispatch_of(layer: Call) -> Call:
    """The dispatch within a call of `moe_mlp`."""
    local, limit, spares = (
        layer.inputs[3].shape[0],
        layer.params["max_tokens"],
        layer.params["spare_experts"],
    )
    params = {
        "num_experts": layer.size * local,
        "layout": "expert",
        "quant": None,
        "max_tokens": limit,
        "align": 1,
        "zero_fill": False,
        "presum": True,
        "spare_experts": spares,
        "slack": SLACK if limit is None or spares < local else 0,  # else the room is the mean
    }
    return replace(layer, op="moe_dispatch", inputs=layer.inputs[:3], outputs=[], params=params)


class Forward:
    def __init__(self, call: Call, resize: Callable[[Call], Runner] | None = None) -> None:
        step, self._call = dispatch_of(call), call
        self._dispatch = (
            resize(step) if resize else call.step(step.op, step.inputs, [], **step.params)
        )

    def resized(self, call: Call) -> Forward:
        return Forward(call, getattr(self._dispatch, "resized", None))

    def __call__(self, inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        *tokens, gate_up, down, kept = inputs
        call, gemm, dispatched = self._call, self._gemm, list[Tensor]()
        self._dispatch([*tokens, kept.handle], dispatched)
        rows, _, kept.weights, counts = dispatched
        routes = kept.handle._routing
        gemms = kept.gemms = expert_gemms(routes, counts, gemm)
        gate_up, down = _stacks(routes, [gate_up, down])

        hidden = gemms.multiply(rows, gate_up, transposed=True)
        del rows, dispatched
        active = call.kernels.empty(call.inputs[0].like((*routes.dims, down.own.shape[2])))
        call.kernels.activate(call.params["activation"], hidden, kept.weights, gemms.used, active)
        y = gemms.multiply(active, down, transposed=True, memory=_for_combine(kept))
        del active
        outputs += _combined(call, routes, y), hidden

    @cached_property
    def _gemm(self) -> Gemm | None:
        """Also loads the local kernels, before any of this plan's kernels waits for a peer."""
        call = self._call
        call.kernels.preload(call.inputs[0].dtype, call.params["spare_experts"] > 0)
        return grouped_gemm_for(call)


def backward(call: Call) -> Runner:
    """What travels does not depend on `needs`, which may differ between ranks."""
    framework, (grad_spec, x_spec, *_, hidden_spec) = call.framework, call.inputs
    needs_gate_up, needs_down = call.params["needs"]

    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        grad, x, gate_up, down, hidden, kept = inputs
        routes, gemms, kernels = kept.handle._routing, kept.gemms, call.kernels
        own, spare = list[Tensor](), list[Tensor]()

        def add_weight_gradient(left: Tensor, right: Tensor, is_needed: bool) -> None:
            if is_needed or routes.loans:
                own.append(gemms.own_products(left, right))
            if routes.loans:
                spare.append(gemms.spare_products(left, right))

        (rows,) = routes.spread((grad_spec,), [grad], False)
        gate_up, down = _stacks(routes, [gate_up, down])
        active = gemms.multiply(rows, down, transposed=False)
        grad_hidden = kernels.empty(hidden_spec)
        grad_weights = framework.empty(framework.spec(kept.weights))
        kernels.activate_backward(
            call.params["activation"],
            *(hidden, kept.weights, gemms.used),
            *(active, grad_hidden, grad_weights),
        )
        add_weight_gradient(rows, active, needs_down)
        del rows, active
        (rows,) = routes.spread((x_spec,), [x], False)
        add_weight_gradient(grad_hidden, rows, needs_gate_up)
        del rows

        await_repaid = _beside(routes, lambda: routes.loans.repay(spare, own)) if spare else None
        rows = gemms.multiply(grad_hidden, gate_up, transposed=False, memory=_for_combine(kept))
        if await_repaid:
            await_repaid()
            own = [total for total, n in zip(own, (needs_down, needs_gate_up), strict=True) if n]
        outputs.append(_combined(call, routes, rows))
        outputs += routes.return_weights(grad_weights), *reversed(own)

    return run


def _combined(call: Call, routes: Routes, rows: Tensor) -> Tensor:
    spec = call.inputs[0].resized(0, *routes.dims)
    return routes.total(Sum(spec, False, None, call.deterministic), [rows], None)


def _for_combine(kept: Kept) -> Memory:
    """Where the peers can read rows in place."""
    routes = kept.handle._routing
    nbytes = routes.call.inputs[0].resized(0, *routes.dims).nbytes
    return kept.shared_memory if nbytes >= _LEAST_SHARED_BYTES else nullcontext


def _stacks(routes: Routes, weights: Tensors) -> list[Stack]:
    """Starts to borrow the spares' weights."""
    framework, loans = routes.call.framework, routes.loans
    if loans is None:
        return [*map(Stack, weights)]
    empty = routes.call.kernels.empty
    borrowed = [empty(framework.spec(own).resized(0, loans.busy)) for own in weights]
    wait = _beside(routes, lambda: loans.lend(weights, borrowed))
    return [Stack(*pair, wait) for pair in zip(weights, borrowed, strict=True)]


def _beside(routes: Routes, transfer: Callable[[], None]) -> Callable[[], None]:
    """Queues a transfer on a second stream. Its tensors must live until the result is called."""
    call = routes.call
    if (streams := call.framework.streams(call.device)) is None:
        transfer()
        return type(None)
    known, key = call._planner.op_state, (_beside, call.framework, call.device)
    if key not in known:
        known[key] = streams.new()
    side, current = known[key], streams.current()
    streams.follow(side, current)
    streams.call_on(side, current, transfer)
    done = streams.mark(side)
    return lambda: streams.hold(current, done)
