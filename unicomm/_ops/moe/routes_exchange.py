"""MoE routes for any backend, built from local kernels and the exchange.

A token travels once to each rank that has one of its experts, and fans out there. Expert outputs
return unreduced, so a token's sum is rounded once and does not depend on the number of ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from ..._contracts.backend import Call, Region, Route, Runner
from ..._contracts.kernels import Buckets
from ..._contracts.spec import CPU, INT64, Tensor
from .. import mxfp8
from ..exchange import span, spans
from .routes import MAX_SLOTS, MINUS_ONE, MakeRoutes, Routes


class _Leg(NamedTuple):
    """How many rows this rank sends to each rank, and how many it gets from each."""

    sent: Sequence[int]
    received: Sequence[int]


class ExchangeRoutes(Routes):
    @staticmethod
    def plan(call: Call) -> MakeRoutes:
        # A table of the tokens and slots that leave for each rank, then of those that arrive.
        table, size = call.inputs[0].like((4, call.size), INT64), call.size
        cells = [tuple(span(8 * (row * size + p), 8) for p in range(size)) for row in range(4)]
        routes = [Route(0, 0, cells[0], cells[2]), Route(0, 0, cells[1], cells[3])]
        return partial(ExchangeRoutes, call, call.step("exchange", [table], [table], routes=routes))

    def __init__(
        self, call: Call, exchange_counts: Runner, ids: Tensor, check: Callable[[], None]
    ) -> None:
        super().__init__(call, ids)
        tokens, top_k, size = self._tokens, self._top_k, call.size
        # Reading counts would make a device wait, so there every rank gets room for the limit.
        self._padded = self._limit is not None and call.device != CPU
        room = self._limit if self._padded else 0

        table = self._framework.empty(self._spec((4, size), INT64))
        buckets = Buckets(0, self._local, size, room, by_token=True)
        self._by_token = self._sort(ids, buckets, size * (room or tokens), table[0])
        buckets = Buckets(0, self._local, size, room * top_k)
        self._by_slot = self._sort(ids, buckets, (size * room or tokens) * top_k, table[1])
        if self._padded:
            counts = [[room] * size, [room * top_k] * size] * 2
        else:
            exchange_counts([table], [table])
            counts = table.tolist()
            check()  # a device that gave up has left garbage
            self._check_arrivals(counts[2], counts[3])
        self._out = _Leg(counts[0], counts[2])
        self._back = _Leg(counts[3], counts[1]) if self._by_expert else _Leg(counts[2], counts[0])
        self.rows = sum(self._back.sent) if self._limit is None else self._most_rows
        #: For each row, the arrival that it copies; for each row to return, the row. None if same.
        self._row_sources: Tensor | None = None
        self._returning: Tensor | None = None

    def dispatch(self, x: Tensor, weights: Tensor) -> list[Tensor]:
        tensors = mxfp8.quantize(self._kernels, x) if self.call.params["quant"] else [x]
        picks, top_k, local = self._by_token.order, self._top_k, self._local
        # Padding must arrive as id -1, which picking would leave unspecified.
        ids = self._take(self._ids, picks, (sum(self._out.sent), top_k), fill=MINUS_ONE)
        picked = [(tensor, picks) for tensor in (*tensors, weights)]
        *arrived, weights, ids = self._move([*picked, (ids, None)], self._out)

        first, arrivals = self.call.rank * local, sum(self._out.received)
        slots = self.rows if self._by_expert else arrivals * top_k
        slots_in_order = self._slots_to_return(ids) if self._by_expert else None
        experts = self._experts = self._sort(ids, Buckets(first, 1, local), slots)
        if self._by_expert:
            self._row_sources = experts.order
            self._returning = self._take_slots(
                experts.position, slots_in_order, (sum(self._back.sent),), MINUS_ONE
            )
            ids = self._take_slots(experts.keys, experts.order, (self.rows, 1), MINUS_ONE)
            weights = self._take_slots(weights, experts.order, (self.rows, 1))
        else:
            if self._limit is not None:
                present = self._sort(ids, Buckets(first, local, 1, by_token=True), self.rows)
                self._row_sources, self._returning = present.order, present.position
            ids = self._fan_out(experts.keys, MINUS_ONE)
            weights = self._fan_out(self._local_slots(weights))
        return [*map(self._fan_out, arrived), ids, weights, experts.counts]

    def spread(self, tokens: Tensor) -> Tensor:
        return self._fan_out(self._move([(tokens, self._by_token.order)], self._out)[0])

    def combine(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        moving = [rows] if weights is None else [rows, weights]
        returned = self._move([(tensor, self._returning) for tensor in moving], self._back)
        return self._sum(returned[0], None if weights is None else returned[1])

    def return_weights(self, weights: Tensor) -> Tensor:
        if self._by_expert:
            (returned,) = self._move([(weights, self._returning)], self._back)
            return self._take_slots(returned, self._by_slot.position, (self._tokens, self._top_k))
        if self._returning is not None:
            weights = self._take(weights, self._returning, (sum(self._back.sent), self._top_k))
        return self._sum(self._move([(self._local_slots(weights), None)], self._back)[0], None)

    def _check_arrivals(self, tokens: Sequence[int], slots: Sequence[int]) -> None:
        most = MAX_SLOTS if self._limit is None else self._limit
        for rank, (count, used) in enumerate(zip(tokens, slots, strict=True)):
            if not (0 <= count <= most and count <= used <= count * self._top_k):
                raise self._impossible(f"{count} tokens in {used} slots from rank {rank}", [rank])
        if sum(tokens) * self._top_k > MAX_SLOTS:
            raise OverflowError(f"moe_dispatch: more than {MAX_SLOTS} slots arrive at one rank")

    def _slots_to_return(self, ids: Tensor) -> Tensor:
        """The arrived slots of this rank's experts, by source rank."""
        call, local, promised = self.call, self._local, sum(self._back.sent)
        room = self._out.received[0] * self._top_k if self._padded else 0
        by_source = Buckets(call.rank * local, local, call.size if room else 1, room, segment=room)
        slots = self._sort(ids, by_source, ids.shape[0] * self._top_k)
        # The counts size the tables that the ids fill. On a device, where a look would cost a wait,
        # the sort drops what does not fit.
        if call.device == CPU and (found := sum(slots.counts.tolist())) != promised:
            raise self._impossible(f"{promised} slots, but the ids that arrived fill {found}")
        return slots.order

    def _sum(self, returned: Tensor, weights: Tensor | None) -> Tensor:
        out = self._kernels.empty(self._framework.spec(returned).resized(0, self._tokens))
        if self._by_expert:
            self._kernels.sum_rows(returned, self._by_slot.position, self._ids, weights, out)
        else:
            self._kernels.sum_rows(returned, self._by_token.position, None, weights, out)
        return out

    def _fan_out(self, arrived: Tensor, fill: int = 0) -> Tensor:
        if self._row_sources is None:
            return arrived
        divisor = max(self._top_k, 1) if self._by_expert else 1
        return self._take(arrived, self._row_sources, (self.rows, arrived.shape[1]), fill, divisor)

    def _move(self, items: Sequence[tuple[Tensor, Tensor | None]], leg: _Leg) -> list[Tensor]:
        """Exchanges the rows of matrices, each in the order of its row table if it has one."""
        framework = self._framework
        inputs = [tensor for tensor, _ in items]
        targets = [framework.spec(tensor).resized(0, sum(leg.received)) for tensor in inputs]
        starts = list(accumulate(leg.sent, initial=0))
        routes = []
        for index, ((_, picks), target) in enumerate(zip(items, targets, strict=True)):
            row = target.shape[1] * target.dtype.itemsize
            recv = spans(leg.received, row)
            if picks is None:
                routes.append(Route(index, index, spans(leg.sent, row), recv))
            else:
                send = tuple(Region(s, n, row, row) for s, n in zip(starts, leg.sent, strict=False))
                routes.append(Route(index, index, send, recv, len(inputs)))
                inputs.append(picks)
        outputs = [*map(self._kernels.empty, targets)]
        self.call.step("exchange", [*map(framework.spec, inputs)], targets, routes=routes)(
            inputs, outputs
        )
        return outputs
