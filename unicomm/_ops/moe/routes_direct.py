"""MoE routes for a backend that does the routing itself, in four steps and some optional ones.

docs/reference/steps.md has their contracts. A decode step waits for the host's part of each call,
so all that follows from the specs is worked out once, and a call only allocates and runs a step.

There is no scratch beside the backend's buffers. With N as `max_tokens`, a handle holds
4 (W N K + T K + W) bytes, and 4 T K more if the host checks the ids.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..._contracts.backend import Call, Runner
from ..._contracts.op import Tensors
from ..._contracts.spec import FLOAT32, FLOATS, INT32, INT64, Spec, Tensor, widened
from ..._planning.plan_cache import PlanCache
from ..._registry.steps import Argument, declare_step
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

#: The length of dim 0 of each output.
_Lengths = Sequence[int]


class _Built:
    """A step's runner, and what allocates its outputs."""

    def __init__(self, call: Call, runner: Runner, outputs: Sequence[Spec]) -> None:
        self._run, self._pointer = runner, call.framework.pointer
        self.any_rows = getattr(runner, "any_rows", None)
        self._allocators = [*map(call.framework.allocator_of_rows, outputs)]
        self._allocate = getattr(runner, "allocate_outputs", None) or _allocate

    def __call__(
        self, inputs: Tensors, tokens: int, rows: int, lengths: _Lengths, out: Tensor = None
    ) -> list[Tensor]:
        outputs = self._allocate(self._allocators, lengths) if out is None else [out]
        if self.any_rows:
            self.any_rows(tokens, rows, *map(self._pointer, (*inputs, *outputs)))
        else:
            self._run(inputs, outputs)
        return outputs


def _allocate(allocators: Sequence[Callable[[int], Tensor]], lengths: _Lengths) -> list[Tensor]:
    return [allocate(length) for allocate, length in zip(allocators, lengths, strict=False)]


class _Step(NamedTuple):
    op: str
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    params: dict[str, Any]

    def is_offered(self, call: Call) -> bool:
        return call.has_step(self.op, self.inputs, self.outputs, **self.params)

    def build(self, call: Call) -> _Built:
        runner = call.step(self.op, self.inputs, self.outputs, **self.params)
        return _Built(call, runner, self.outputs)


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

    def dispatch(self, batched: bool, is_real: bool = True) -> _Step:
        call, ids = self.call, self._ids
        stray = stray_cell(call, watched=True) if is_real and not host_checks_ids(call) else None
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
    """The built steps of all dispatches that differ only in their tokens and rows."""

    def __init__(self) -> None:
        self._for_all: dict[Hashable, _Built] = {}
        self._kept = PlanCache()

    def get(
        self, routes: DirectRoutes, key: Hashable, describe: Callable[..., _Step], *args: Any
    ) -> _Built:
        """Of the step `describe(steps, *args)`. `key` tells such steps apart, whatever the rows."""
        key = describe, routes.room, key
        if built := self._for_all.get(key) or self._kept.get((key, routes.tokens, routes.dims)):
            return built
        built = describe(routes.steps(), *args).build(routes.call)
        if built.any_rows or describe is _Steps.return_weights:
            self._for_all[key] = built
        else:
            self._kept.add((key, routes.tokens, routes.dims), built)
        return built

    def get_if_offered(
        self, routes: DirectRoutes, key: Hashable, describe: Callable[..., _Step], *args: Any
    ) -> _Built | None:
        if (is_offered := self._kept.get(question := (describe, routes.room, key, bool))) is None:
            step = describe(routes.steps(), *args)
            is_offered = self._kept.add(question, step.is_offered(routes.call))
        return self.get(routes, key, describe, *args) if is_offered else None


class _Dispatcher:
    """The runner of `moe_dispatch`."""

    def __init__(self, call: Call, batched: bool) -> None:
        self._call, self._limit, self._batched = call, call.params["max_tokens"], batched
        self._casts_weights = call.inputs[2].dtype != FLOAT32
        self._layout, self._runners = Layout.of(call), _Runners()
        self._most = self._layout.worst_case(self._limit or 0)
        #: The outputs that have the rows' dims.
        self._moved = len(dispatched_specs(call, self._most)) - 1

    def resized(self, call: Call) -> _Dispatcher:
        other = object.__new__(_Dispatcher)
        vars(other).update(vars(self), _call=call)
        return other

    def __call__(self, inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        x, ids, weights, *others, handle = inputs
        call, runners, (tokens, top_k) = self._call, self._runners, self._call.inputs[1].shape
        if self._casts_weights:
            weights = call.framework.cast(weights, FLOAT32)
        room, dims = self._counted(ids) if self._limit is None else (self._limit, self._most)
        routes = DirectRoutes(call, runners, room, dims)
        route_words = (call.size * room + tokens) * top_k + call.size
        lengths = *[dims[0]] * self._moved, self._layout.local_experts, route_words
        send = runners.get(routes, None, _Steps.dispatch, self._batched)
        *results, routes.route = send([ids, weights, x, *others], tokens, routes.rows, lengths)
        handle._routing = routes
        outputs += results

    def _count(self, ids: Tensor) -> Tensor:
        routes = DirectRoutes(self._call, self._runners, 0, (0,))
        count = self._runners.get(routes, None, _Steps.count)
        return count([ids], routes.tokens, 0, [self._call.size + 1])[0]

    def _counted(self, ids: Tensor) -> tuple[int, RowDims]:
        """The room for each rank's tokens, and the rows here."""
        call, counts = self._call, self._count(ids)
        *sizes, rows = read_counts(call, counts)
        for rank, tokens in enumerate(sizes):
            if tokens < 0 or (rank == call.rank and tokens != call.inputs[1].shape[0]):
                raise impossible(call, f"{tokens} tokens on rank {rank}", [rank])
        layout, room = self._layout, max(sizes)
        (most,) = layout.worst_case(room)
        if max(most, call.size * room * max(layout.top_k, 1)) > MAX_SLOTS:
            raise OverflowError(f"moe_dispatch: the ranks have more than {MAX_SLOTS} slots")
        if not 0 <= rows <= most:
            raise impossible(call, f"{rows} rows from {sum(sizes)} tokens")
        # Room in steps of an eighth lets calls with new token counts share their runners.
        step = 1 << max(room.bit_length() - 4, 0)
        roomier = -(-room // step) * step
        fits = call.size * roomier * max(layout.top_k, 1) <= MAX_SLOTS
        return roomier if fits else room, (rows,)


class DirectRoutes(Routes):
    #: From the dispatch's step.
    route: Tensor

    @staticmethod
    def plan(call: Call, batched: bool = False) -> Runner | None:
        # Token counts differ by rank, so the steps are asked about a dispatch of none.
        empty = replace(call, inputs=[spec.resized(0, 0) for spec in call.inputs])
        room, x = call.params["max_tokens"] or 0, call.inputs[0]
        dims = Layout.of(call).worst_case(room)
        y = x.like((*dims, math.prod(x.shape[1:])), x.dtype if x.dtype in FLOATS else FLOAT32)
        steps = _Steps(empty, room, dims)
        needed = (
            steps.dispatch(batched, is_real=False),
            steps.count(),
            steps.spread(payloads_of(empty), call.params["zero_fill"]),
            steps.collect(Sum(y, False, None, call.deterministic).after(call)),
        )
        is_offered = all(step.is_offered(call) for step in needed)
        return _Dispatcher(call, batched) if is_offered else None

    def __init__(self, call: Call, runners: _Runners, room: int, dims: RowDims) -> None:
        self.call, self._runners, self.room, self.dims = call, runners, room, dims
        self.rows = math.prod(dims)

    def steps(self) -> _Steps:
        return _Steps(self.call, self.room, self.dims)

    def spread(self, specs: tuple[Spec, ...], payloads: Tensors, zero_fill: bool) -> list[Tensor]:
        key = zero_fill, *[(spec.shape[1:], spec.dtype) for spec in specs]
        spread = self._runners.get(self, key, _Steps.spread, specs, zero_fill)
        return spread([self.route, *payloads], self.tokens, self.rows, self.dims[:1] * len(specs))

    def spread_weighted(
        self, grad: Tensor, y: Tensor, weights: Tensor, for_weights: bool
    ) -> list[Tensor]:
        framework = self.call.framework
        spec = framework.spec(grad)
        key = spec.shape[1:], spec.dtype, for_weights
        fused = self._runners.get_if_offered(self, key, _Steps.spread_weighted, spec, for_weights)
        if fused is None:
            return super().spread_weighted(grad, y, weights, for_weights)
        inputs = [self.route, grad, y, framework.cast(weights, widened(spec.dtype))]
        return fused(inputs, self.tokens, self.rows, self.dims[:1] * (1 + for_weights))

    def combine(self, kind: Sum, terms: Tensors, out: Tensor | None) -> Tensor:
        key, tokens = (kind.y.shape[1:], kind.y.dtype, kind[1:]), self.tokens
        collect = self._runners.get(self, key, _Steps.collect, kind)
        return collect([terms[0], self.route, *terms[1:]], tokens, self.rows, [tokens], out)[0]

    def combine_by_slot(self, kind: Sum, terms: Tensors, out: Tensor | None) -> Tensor | None:
        y, ids, weights = terms
        specs = kind.y, self.call.framework.spec(ids)
        key = kind.y, specs[1].dtype
        collect = self._runners.get_if_offered(self, key, _Steps.collect_slots, *specs)
        tokens = specs[1].shape[0]
        return (
            collect and collect([y, self.route, ids, weights], tokens, self.rows, [tokens], out)[0]
        )

    def sent_ids(self) -> Tensor:
        ids, end = self.call.inputs[1], self.route.shape[0] - self.call.size
        return self.call.framework.reshape(self.route[end - ids.numel : end], ids.shape)

    def arrived_slots(self) -> Tensor:
        shape = self.call.size, self.room, self.call.inputs[1].shape[1]
        return self.call.framework.reshape(self.route[: math.prod(shape)], shape)

    def return_weights(self, weights: Tensor) -> Tensor:
        framework = self.call.framework
        spec, slots = framework.spec(weights), self.call.size * self.room
        # The route starts with `places`. Each slot is 0 on all ranks but its expert's.
        table = framework.empty(spec.like((slots, self.call.inputs[1].shape[1])))
        flat = framework.reshape(weights, (spec.numel,))
        self.call.kernels.take_rows(flat, self.route, 1, 0, table)
        add = self._runners.get(self, None, _Steps.return_weights)
        return add([table], 0, 0, [self.room])[0][: self.tokens]
