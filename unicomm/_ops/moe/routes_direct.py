"""MoE routes for a backend that does the routing itself, in four steps and some optional ones.

docs/reference/steps.md has their contracts. A decode step waits for the host's part of each call,
so all that follows from the specs is worked out once, and a call only allocates and runs a step.

There is no scratch beside the backend's buffers. With N as `max_tokens`, a handle holds
4 (W N K + T K + W) bytes, and 4 T K more if the host checks the ids.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from ..._contracts.backend import Call, Runner
from ..._contracts.op import Tensors
from ..._contracts.spec import FLOAT32, FLOATS, INT32, INT64, Spec, Tensor, widened
from ..._registry.steps import OF_ANY_ROWS, Argument, declare_step
from ..formats import QUANTS
from ..params import a_count, one_of
from .ids import host_checks_ids, stray_cell
from .layouts import (
    MAX_SLOTS,
    Layout,
    RowDims,
    as_rows,
    batched_specs,
    dispatched_specs,
    payloads_of,
)
from .params import PLACEMENT, flag
from .routes import Routes, Sum, impossible, read_counts

_COMMON = {**PLACEMENT, "top_k": a_count("top_k", least=0), "room": a_count("room", least=0)}
declare_step("count_rows", **_COMMON)
_SENDING = {"quant": one_of("quant", QUANTS), "zero_fill": flag(True), "stray": Argument(None)}
declare_step("dispatch_rows", **_COMMON, **_SENDING)
declare_step("dispatch_batches", **_COMMON, **_SENDING)
# These follow a dispatch that has run, when it is too late to decline.
declare_step("spread_rows", **_COMMON, zero_fill=flag(True, Argument))
declare_step(
    "collect_rows",
    **_COMMON,
    weighted=flag(False, Argument),
    biased=flag(False, Argument),
    presum=flag(False),
    keyed=flag(False),
)
declare_step("collect_slots", **_COMMON)
declare_step("spread_weighted_rows", **_COMMON)
OF_ANY_ROWS.update(
    ("count_rows", "dispatch_rows", "spread_rows", "spread_weighted_rows", "collect_rows")
)

#: How many runners of each step a plan keeps. Without `max_tokens`, sizes have no end.
_KEPT = 16


class _Built(NamedTuple):
    run: Runner
    allocate_outputs: Callable[[], list[Tensor]]

    def __call__(self, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
        outputs = self.allocate_outputs() if out is None else [out]
        self.run(inputs, outputs)
        return outputs


class _Step(NamedTuple):
    op: str
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    params: dict[str, Any]

    def is_offered(self, call: Call) -> bool:
        return call.has_step(self.op, self.inputs, self.outputs, **self.params)

    def build(self, call: Call) -> _Built:
        runner = call.step(self.op, self.inputs, self.outputs, **self.params)
        if allocate_outputs := getattr(runner, "allocate_outputs", None):
            return _Built(runner, allocate_outputs)
        allocators = [*map(call.framework.allocator, self.outputs)]
        return _Built(runner, lambda: [allocate() for allocate in allocators])

    def build_if_offered(self, call: Call) -> _Built | None:
        return self.build(call) if self.is_offered(call) else None


class _Steps:
    """Describes the steps of a dispatch with room for `room` tokens from each rank."""

    def __init__(self, call: Call, room: int, dims: RowDims) -> None:
        self.call, self.room, self.dims = call, room, dims
        self._ids = ids = call.inputs[1]
        top_k = ids.shape[1]
        self._route = ids.like([call.size * room * top_k + ids.numel + call.size], INT32)
        self._params = {name: call.params[name] for name in PLACEMENT}
        experts = call.size * Layout.of(call).local_experts
        self._params.update(num_experts=experts, top_k=top_k, room=room)

    def count(self) -> _Step:
        counts = self._ids.like([self.call.size + 1], INT64)
        return _Step("count_rows", [self._ids], [counts], {**self._params, "room": 0})

    def dispatch(self, stray: object, batched: bool) -> _Step:
        call, ids = self.call, self._ids
        inputs = [ids, ids.like(dtype=FLOAT32), *payloads_of(call)]
        outputs = [*(batched_specs if batched else dispatched_specs)(call, self.dims), self._route]
        own = {"quant": call.params["quant"], "zero_fill": call.params["zero_fill"], "stray": stray}
        name = "dispatch_batches" if batched else "dispatch_rows"
        return _Step(name, inputs, outputs, {**self._params, **own})

    def spread(self, payloads: Sequence[Spec], zero_fill: bool) -> _Step:
        params = {**self._params, "zero_fill": zero_fill}
        return _Step("spread_rows", [self._route, *payloads], as_rows(payloads, self.dims), params)

    def spread_weighted(self, grad: Spec, for_weights: bool) -> _Step:
        (y,) = as_rows([grad], self.dims)
        weights = y.like((*self.dims, 1), widened(y.dtype))
        outputs = [y, weights][: 1 + for_weights]
        return _Step("spread_weighted_rows", [self._route, grad, y, weights], outputs, self._params)

    def collect(self, kind: Sum) -> _Step:
        y = kind.y
        inputs, out = [y, self._route], y.like((self._ids.shape[0], y.shape[-1]))
        if kind.weighted:
            inputs.append(y.like((*self.dims, 1), FLOAT32))
        if kind.bias:
            inputs.append(out.like(dtype=kind.bias))
        if kind.keyed:
            inputs.append(self._ids.like(dtype=INT32))
        params = {**self._params, "weighted": kind.weighted, "biased": kind.bias is not None}
        params.update(presum=kind.presum, keyed=kind.keyed)
        return _Step("collect_rows", inputs, [out], params)

    def collect_slots(self, y: Spec, ids: Spec) -> _Step:
        inputs = [y, self._route, ids, ids.like(dtype=FLOAT32)]
        return _Step("collect_slots", inputs, [y.like((ids.shape[0], y.shape[-1]))], self._params)

    def return_weights(self) -> _Step:
        mine = self._ids.like((self.room, self._ids.shape[1]), FLOAT32)
        return _Step("reduce_scatter", [mine.resized(0, self.call.size * self.room)], [mine], {})


class _Runners:
    """The built steps that all of a plan's dispatches of one size share."""

    def __init__(self, call: Call, room: int, dims: RowDims, batched: bool = False) -> None:
        self.steps = steps = _Steps(call, room, dims)
        stray = None if host_checks_ids(call) else stray_cell(call, watched=True)
        self.dispatch = steps.dispatch(stray, batched).build(call)
        self.spread = lru_cache(_KEPT)(lambda *key: steps.spread(*key).build(call))
        self.collect = lru_cache(_KEPT)(lambda kind: steps.collect(kind).build(call))
        self.spread_weighted = lru_cache(_KEPT)(
            lambda *key: steps.spread_weighted(*key).build_if_offered(call)
        )
        self.collect_slots = lru_cache(_KEPT)(
            lambda *key: steps.collect_slots(*key).build_if_offered(call)
        )

    @cached_property
    def return_weights(self) -> _Built:
        return self.steps.return_weights().build(self.steps.call)


class _Dispatcher:
    """The runner of `moe_dispatch`."""

    def __init__(self, call: Call, batched: bool) -> None:
        self._call, self._limit, self._batched = call, call.params["max_tokens"], batched
        self._casts_weights = call.inputs[2].dtype != FLOAT32
        self._sized = lru_cache(_KEPT)(partial(_Runners, call))

    def resized(self, call: Call) -> _Dispatcher:
        return _Dispatcher(call, self._batched)

    def __call__(self, inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        x, ids, weights, *others, handle = inputs
        if self._casts_weights:
            weights = self._call.framework.cast(weights, FLOAT32)
        runners = self._counted(ids) if self._limit is None else self._fixed
        results = runners.dispatch([ids, weights, x, *others])
        handle._routing = DirectRoutes(runners, results.pop())
        outputs += results

    @cached_property
    def _fixed(self) -> _Runners:
        dims = Layout.of(self._call).worst_case(self._limit)
        return _Runners(self._call, self._limit, dims, self._batched)

    @cached_property
    def _count(self) -> _Built:
        return _Steps(self._call, 0, (0,)).count().build(self._call)

    def _counted(self, ids: Tensor) -> _Runners:
        call, (counts,) = self._call, self._count([ids])
        *sizes, rows = read_counts(call, counts)
        for rank, tokens in enumerate(sizes):
            if tokens < 0 or (rank == call.rank and tokens != call.inputs[1].shape[0]):
                raise impossible(call, f"{tokens} tokens on rank {rank}", [rank])
        layout, room = Layout.of(call), max(sizes)
        (most,) = layout.worst_case(room)
        if max(most, call.size * room * max(layout.top_k, 1)) > MAX_SLOTS:
            raise OverflowError(f"moe_dispatch: the ranks have more than {MAX_SLOTS} slots")
        if not 0 <= rows <= most:
            raise impossible(call, f"{rows} rows from {sum(sizes)} tokens")
        # Room in steps of an eighth lets calls with new token counts share their runners' set-up.
        step = 1 << max(room.bit_length() - 4, 0)
        roomier = -(-room // step) * step
        fits = call.size * roomier * max(layout.top_k, 1) <= MAX_SLOTS
        return self._sized(roomier if fits else room, (rows,))


class DirectRoutes(Routes):
    @staticmethod
    def plan(call: Call, batched: bool = False) -> Runner | None:
        # Token counts differ by rank, so the steps are asked about a dispatch of none.
        empty = replace(call, inputs=[spec.resized(0, 0) for spec in call.inputs])
        room, x = call.params["max_tokens"] or 0, call.inputs[0]
        dims = Layout.of(call).worst_case(room)
        y = x.like((*dims, math.prod(x.shape[1:])), x.dtype if x.dtype in FLOATS else FLOAT32)
        steps = _Steps(empty, room, dims)
        needed = (
            steps.dispatch(stray=None, batched=batched),
            steps.count(),
            steps.spread(payloads_of(empty), call.params["zero_fill"]),
            steps.collect(Sum(y, False, None, call.deterministic).after(call)),
        )
        is_offered = all(step.is_offered(call) for step in needed)
        return _Dispatcher(call, batched) if is_offered else None

    def __init__(self, runners: _Runners, route: Tensor) -> None:
        steps = runners.steps
        self.call, self.dims, self._runners, self._route = steps.call, steps.dims, runners, route

    def spread(self, specs: tuple[Spec, ...], payloads: Tensors, zero_fill: bool) -> list[Tensor]:
        return self._runners.spread(specs, zero_fill)([self._route, *payloads])

    def spread_weighted(
        self, grad: Tensor, y: Tensor, weights: Tensor, for_weights: bool
    ) -> list[Tensor]:
        framework = self.call.framework
        spec = framework.spec(grad)
        if (fused := self._runners.spread_weighted(spec, for_weights)) is None:
            return super().spread_weighted(grad, y, weights, for_weights)
        return fused([self._route, grad, y, framework.cast(weights, widened(spec.dtype))])

    def combine(self, kind: Sum, terms: Tensors, out: Tensor | None) -> Tensor:
        return self._runners.collect(kind)([terms[0], self._route, *terms[1:]], out)[0]

    def combine_by_slot(self, kind: Sum, terms: Tensors, out: Tensor | None) -> Tensor | None:
        y, ids, weights = terms
        collect = self._runners.collect_slots(kind.y, self.call.framework.spec(ids))
        return collect and collect([y, self._route, ids, weights], out)[0]

    def sent_ids(self) -> Tensor:
        ids, end = self.call.inputs[1], self._route.shape[0] - self.call.size
        return self.call.framework.reshape(self._route[end - ids.numel : end], ids.shape)

    def arrived_slots(self) -> Tensor:
        shape = self.call.size, self._runners.steps.room, self.call.inputs[1].shape[1]
        return self.call.framework.reshape(self._route[: math.prod(shape)], shape)

    def return_weights(self, weights: Tensor) -> Tensor:
        framework = self.call.framework
        spec, slots = framework.spec(weights), self.call.size * self._runners.steps.room
        # The route starts with `places`. Each slot is 0 on all ranks but its expert's.
        table = framework.empty(spec.like((slots, self.call.inputs[1].shape[1])))
        flat = framework.reshape(weights, (spec.numel,))
        self.call.kernels.take_rows(flat, self._route, 1, 0, table)
        return self._runners.return_weights([table])[0][: self.tokens]
