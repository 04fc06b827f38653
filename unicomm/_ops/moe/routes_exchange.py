"""MoE routes for any backend, built from local kernels and the exchange.

A token travels once to each rank that has one of its experts, and fans out there. Expert outputs
return unreduced, so a token's sum does not depend on the number of ranks. `presum` and
`_sums_wide_first` are the exceptions.

With R rows, and N, K, W, X, Y and H' as in docs/moe.md, a handle holds about 4 R + 32 W N K bytes.
A dispatch's scratch is the tokens that arrive, at most W N X, and a combine's the rows that return.
Both double where the backend only carries bytes, and a bias adds a float32 copy of the rows. Adding
on the experts' rank first takes W N K (Y + 4 H') + 8 W N H' instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from ..._contracts.backend import Call, Region, Route, Runner
from ..._contracts.kernels import Buckets
from ..._contracts.op import Tensors
from ..._contracts.spec import CPU, FLOAT32, INT64, Spec, Tensor, widened
from ..exchange import span, spans
from ..formats import Quantization, quantization
from .ids import narrowed_ids, stray_cell
from .layouts import MAX_SLOTS, Layout
from .routes import Routes, Sum, impossible, read_counts
from .tables import MINUS_ONE, Sorted, Tables


class _Leg(NamedTuple):
    """How many rows this rank sends to each rank, and how many it gets from each."""

    sent: Sequence[int]
    received: Sequence[int]


class _Sender:
    """The runner of `moe_dispatch`. What it builds serves any number of tokens."""

    def __init__(self, call: Call) -> None:
        self.call, size = call, call.size
        # A table of the tokens and slots that leave for each rank, then of those that arrive.
        table = [call.inputs[0].like((4, size), INT64)]
        cells = [tuple(span(8 * (row * size + p), 8) for p in range(size)) for row in range(4)]
        routes = [Route(0, 0, cells[0], cells[2]), Route(0, 0, cells[1], cells[3])]
        self.exchange_counts = call.step("exchange", table, table, routes=routes)
        self.only_carries_bytes = cache(
            lambda: not call.has_step("exchange", table, table, routes=routes)
        )
        #: By which tensors are picked: the `rerouted` of an exchange's runner.
        self.reroutes: dict[tuple[bool, ...], Callable[[Sequence[Route]], Runner] | None] = {}

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.call)

    @cached_property
    def quant(self) -> Quantization | None:
        return quantization(self.call.params["quant"])

    def resized(self, call: Call) -> _Sender:
        other = object.__new__(_Sender)
        vars(other).update(vars(self), call=call)
        return other

    def __call__(self, inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        call, cast, (x, ids, weights, *others, handle) = self.call, self.call.framework.cast, inputs
        if (narrow := handle._ids) is None:
            narrow = narrowed_ids(call, ids, stray_cell(call, watched=True))
        routing = ExchangeRoutes(self, narrow)
        *rows, ids, weights, counts = routing.dispatch([x, *others], cast(weights, FLOAT32))
        handle._routing = routing
        outputs += *rows, cast(ids, call.inputs[1].dtype), weights, counts


class ExchangeRoutes(Routes):
    #: The slots that have arrived, sorted by local expert, and by source rank.
    _experts: Sorted
    _sources: Sorted

    plan = _Sender

    def __init__(self, sender: _Sender, ids: Tensor) -> None:
        call = self.call = sender.call
        self._sender, self._ids = sender, ids
        self._framework, self._kernels = call.framework, call.kernels
        self._layout, self._limit = sender.layout, call.params["max_tokens"]
        tables = self._tables = Tables(call)
        local, top_k = self._layout.local_experts, self._layout.top_k
        tokens, size = call.inputs[1].shape[0], call.size
        self._row_per_slot = self._layout.name != "rank"
        # Reading counts would make a device wait, so there every rank gets room for the limit.
        self._sends_room = self._limit is not None and call.device != CPU
        room = self._limit if self._sends_room else 0

        table = tables.empty((4, size), INT64)
        buckets = Buckets(0, local, size, room, by_token=True)
        self._by_token = tables.sort(ids, buckets, size * (room or tokens), table[0])
        buckets = Buckets(0, local, size, room * top_k)
        self._by_slot = tables.sort(ids, buckets, (size * room or tokens) * top_k, table[1])
        if self._sends_room:
            counts = [[room] * size, [room * top_k] * size] * 2
        else:
            sender.exchange_counts([table], [table])
            counts = table.tolist()
            if call.device != CPU:  # one that gave up has left garbage
                call._planner.monitor.check()
            self._check_arrivals(counts[2], counts[3])
        self._out, self._tokens_back = _Leg(counts[0], counts[2]), _Leg(counts[2], counts[0])
        self._back = _Leg(counts[3], counts[1]) if self._row_per_slot else self._tokens_back
        arriving = (sum(self._back.sent),)
        self.dims = arriving if self._limit is None else self._layout.worst_case(self._limit)
        #: For each row, the arrival that it copies; for each row to return, the row. None if same.
        self._row_sources: Tensor | None = None
        self._returning: Tensor | None = None

    def dispatch(self, payloads: Tensors, weights: Tensor) -> list[Tensor]:
        """The rows, their local ids and weights, and the experts' counts."""
        if quant := self._sender.quant:
            payloads = quant.quantize(self._kernels, payloads[0])
        tables, picks = self._tables, self._by_token.order
        # Padding must arrive as id -1, which picking would leave unspecified.
        ids = tables.take(self._ids, picks, (sum(self._out.sent), self._layout.top_k), MINUS_ONE)
        picked = [(tensor, picks) for tensor in (*payloads, weights)]
        *arrived, weights, ids = self._move([*picked, (ids, None)], self._out)
        place = self._place_slots if self._row_per_slot else self._place_tokens
        ids, weights = place(ids, weights)
        return [*map(self._fan_out, arrived), ids, weights, self._experts.counts]

    def spread(self, specs: tuple[Spec, ...], payloads: Tensors, zero_fill: bool) -> list[Tensor]:
        picked = [(tensor, self._by_token.order) for tensor in payloads]
        return [*map(self._fan_out, self._move(picked, self._out))]

    def combine(self, kind: Sum, terms: Tensors, out: Tensor | None) -> Tensor:
        framework, wide = self._framework, widened(kind.y.dtype)
        moving = [*map(self._as_matrix, terms[: 1 + kind.weighted])]
        if kind.presum or self._sums_wide_first(kind):
            sums = (self._sum_by_arrival if kind.presum else self._wide_sum_by_arrival)(*moving)
            returned = self._move([(sums, None)], self._tokens_back)
            index, keys = self._by_token.position, None
        else:
            returned = self._move([(tensor, self._returning) for tensor in moving], self._back)
            index = (self._by_slot if self._row_per_slot else self._by_token).position
            keys = terms[-1] if kind.keyed else self._ids if self._row_per_slot else None
        rows, *weights = returned
        if kind.bias is None and framework.spec(rows).dtype == kind.y.dtype:
            return self._sum(rows, index, keys, weights, out)
        total = self._sum(framework.cast(rows, wide), index, keys, weights)
        if kind.bias is not None and kind.y.shape[-1] and self.tokens:
            framework.add_to(total, terms[1 + kind.weighted])
        rounded = framework.cast(total, kind.y.dtype)
        if out is None:
            return rounded
        framework.copy(out, rounded)
        return out

    def return_weights(self, weights: Tensor) -> Tensor:
        tables, top_k = self._tables, self._layout.top_k
        if self._row_per_slot:
            (returned,) = self._move([(self._as_matrix(weights), self._returning)], self._back)
            return tables.take_slots(returned, self._by_slot.position, (self.tokens, top_k))
        if self._returning is not None:
            weights = tables.take(weights, self._returning, (sum(self._back.sent), top_k))
        (returned,) = self._move([(self._local_slots(weights), None)], self._back)
        return self._sum(returned, self._by_token.position, None, [])

    def sent_ids(self) -> Tensor:
        return self._ids

    def arrived_slots(self) -> Tensor | Sequence[int]:
        if not self._sends_room:
            return self._out.received
        shape = self.call.size, self._limit, self._layout.top_k
        return self._framework.reshape(self._experts.keys, shape)

    def _check_arrivals(self, tokens: Sequence[int], slots: Sequence[int]) -> None:
        most, layout = MAX_SLOTS if self._limit is None else self._limit, self._layout
        for rank, (count, used) in enumerate(zip(tokens, slots, strict=True)):
            if not (0 <= count <= most and count <= used <= count * layout.top_k):
                what = f"{count} tokens in {used} slots from rank {rank}"
                raise impossible(self.call, what, [rank])
        if self._limit is not None and layout.is_even and sum(slots) > most * layout.top_k:
            raise impossible(self.call, f"{sum(slots)} slots, more than the mean can be")
        if sum(tokens) * layout.top_k + (layout.align - 1) * layout.local_experts > MAX_SLOTS:
            raise OverflowError(f"moe_dispatch: more than {MAX_SLOTS} slots arrive at one rank")

    def _place_slots(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Gives each arrived slot of this rank's experts a row. Returns those ids and weights."""
        tables = self._tables
        self._sources = self._sort_by_source(ids)
        experts = self._experts = self._sort_by_expert(ids)
        self._row_sources = experts.order
        self._returning = tables.take_slots(
            experts.position, self._sources.order, (sum(self._back.sent),), MINUS_ONE
        )
        ids = tables.take_slots(experts.keys, experts.order, (*self.dims, 1), MINUS_ONE)
        return ids, tables.take_slots(weights, experts.order, (*self.dims, 1))

    def _place_tokens(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Gives each arrived token a row. Returns those ids and weights."""
        tables, local = self._tables, self._layout.local_experts
        first = self.call.rank * local
        self._experts = tables.sort(ids, Buckets(first, 1, local), math.prod(ids.shape))
        if self._limit is not None:
            present = tables.sort(ids, Buckets(first, local, 1, by_token=True), self.dims[0])
            self._row_sources, self._returning = present.order, present.position
        ids = self._fan_out(self._experts.keys, MINUS_ONE)
        return ids, self._fan_out(self._local_slots(weights))

    def _sort_by_source(self, ids: Tensor) -> Sorted:
        call, local, promised = self.call, self._layout.local_experts, sum(self._back.sent)
        room = self._back.sent[0] if self._sends_room else 0
        by_source = Buckets(call.rank * local, local, call.size if room else 1, room, segment=room)
        slots = self._tables.sort(ids, by_source, math.prod(ids.shape))
        # The counts size the tables that the ids fill. On a device, where a look would cost a wait,
        # the sort drops what does not fit.
        if call.device == CPU and (found := sum(slots.counts.tolist())) != promised:
            raise impossible(call, f"{promised} slots, but the ids that arrived fill {found}")
        return slots

    def _sort_by_expert(self, ids: Tensor) -> Sorted:
        """Without `max_tokens`, only this finds how many rows the alignment adds."""
        call, tables, align = self.call, self._tables, self._layout.align
        local, rows = self._layout.local_experts, math.prod(self.dims)
        buckets = Buckets(call.rank * local, 1, local)
        if self._layout.name == "padded":
            capacity, on_host = self.dims[1], call.device == CPU
            # The CPU's sort does not drop what overflows, as it would if a peer's ids repeated.
            spare = math.prod(ids.shape) if on_host else 0
            slots = tables.sort(ids, buckets._replace(capacity=capacity), rows + spare)
            if on_host and (most := max(slots.counts.tolist())) > capacity:
                raise impossible(call, f"{most} rows for an expert that has room for {capacity}")
            return slots
        slots = tables.sort(ids, buckets, rows)
        if align == 1:
            return slots
        if self._limit is None:
            rows = sum(-(-count // align) * align for count in read_counts(call, slots.counts))
            self.dims = (rows,)
        return tables.aligned(slots, align, rows)

    def _sums_wide_first(self, kind: Sum) -> bool:
        """Whether each token's rows return from a rank as one wide row, instead of room for K.

        The order of summation then depends on where the experts live. A backend with its own
        `exchange` keeps the usual order, which it also has in the direct steps.
        """
        if kind.deterministic or kind.keyed or not (self._sends_room and self._row_per_slot):
            return False
        dtype, width = kind.y.dtype, kind.y.shape[-1]
        unreduced = self._layout.top_k * (width * dtype.itemsize + kind.weighted * FLOAT32.itemsize)
        return width * widened(dtype).itemsize < unreduced and self._sender.only_carries_bytes()

    def _sum_by_arrival(self, y: Tensor, *weights: Tensor) -> Tensor:
        return self._sum(y, self._experts.position, self._experts.keys, weights)

    def _wide_sum_by_arrival(self, y: Tensor, *weights: Tensor) -> Tensor:
        # Only the rows that can be in use are widened: the "padded" layout has many more.
        count, take = sum(self._back.sent), self._tables.take
        y, *used = (take(rows, self._returning, (count, rows.shape[1])) for rows in (y, *weights))
        wide = self._framework.cast(y, widened(self._framework.spec(y).dtype))
        return self._sum(wide, self._sources.position, self._experts.keys, used)

    def _sum(
        self, rows: Tensor, index: Tensor, keys: Tensor, weights: Tensors, out: Tensor = None
    ) -> Tensor:
        """`weights` holds one tensor, or none."""
        if out is None:
            out = self._kernels.empty(self._framework.spec(rows).resized(0, index.shape[0]))
        self._kernels.sum_rows(rows, index, keys, weights[0] if weights else None, out)
        return out

    def _local_slots(self, values: Tensor) -> Tensor:
        """`[arrivals, K]` values, with 0 in the slots of other ranks."""
        shape = tuple(values.shape)
        kept = self._tables.take_slots(values, self._experts.order, shape)
        return self._tables.take_slots(kept, self._experts.position, shape)

    def _as_matrix(self, rows: Tensor) -> Tensor:
        if len(self.dims) == 1:
            return rows
        return self._framework.reshape(rows, (math.prod(self.dims), rows.shape[-1]))

    def _fan_out(self, arrived: Tensor, fill: int = 0) -> Tensor:
        if self._row_sources is None:
            return arrived
        divisor = max(self._layout.top_k, 1) if self._row_per_slot else 1
        shape = *self.dims, *arrived.shape[1:]
        return self._tables.take(arrived, self._row_sources, shape, fill, divisor)

    def _move(self, items: Sequence[tuple[Tensor, Tensor | None]], leg: _Leg) -> list[Tensor]:
        """Exchanges the rows of tensors, each in the order of its row table if it has one."""
        framework = self._framework
        inputs = [tensor for tensor, _ in items]
        targets = [framework.spec(tensor).resized(0, sum(leg.received)) for tensor in inputs]
        starts = list(accumulate(leg.sent, initial=0))
        routes = []
        for index, ((_, picks), target) in enumerate(zip(items, targets, strict=True)):
            row = math.prod(target.shape[1:]) * target.dtype.itemsize
            recv = spans(leg.received, row)
            if picks is None:
                routes.append(Route(index, index, spans(leg.sent, row), recv))
            else:
                send = tuple(Region(s, n, row, row) for s, n in zip(starts, leg.sent, strict=False))
                routes.append(Route(index, index, send, recv, len(inputs)))
                inputs.append(picks)
        outputs = [*map(self._kernels.empty, targets)]
        kind, reroutes = tuple(picks is None for _, picks in items), self._sender.reroutes
        if reroute := reroutes.get(kind):
            move = reroute(routes)
        else:
            specs = [*map(framework.spec, inputs)]
            move = self.call.step("exchange", specs, targets, routes=routes)
            reroutes[kind] = getattr(move, "rerouted", None)
        move(inputs, outputs)
        return outputs
