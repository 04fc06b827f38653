"""Spare experts: which ones a dispatch lends, and how their weights and gradients travel.

The ranks gather their counts, and each makes the same plan. The busiest rank lends its largest
expert to the idlest rank with a free spare, which fills up to the mean. That repeats until the
ranks are even or the spares are used. From S = L on, each borrower fills up from one lender.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from ..._contracts.backend import Call, Region, Route, Runner
from ..._contracts.kernels import Buckets
from ..._contracts.op import Tensors
from ..._contracts.spec import INT32, INT64, Spec, Tensor
from ..._registry.steps import portable
from ..exchange import span
from .ids import host_checks_ids, narrowed_ids, stray_cell
from .routes import read_counts
from .tables import Tables


def with_spares(call: Call, send: Runner, gather: Runner | None = None) -> Runner:
    """A dispatch that plans the loans, and has `send` take each slot to whoever serves it."""
    framework, experts, ids_spec = call.framework, call.params["num_experts"], call.inputs[1]
    counts = ids_spec.like((1, experts), INT64)
    gather = gather or call.step("all_gather", [counts], [counts.resized(0, call.size)])
    kind = _KnownLoans if host_checks_ids(call) else _HiddenLoans

    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        x, ids, *others, handle = inputs
        tables, kernels = Tables(call), call.kernels
        if (narrow := handle._ids) is None:
            narrow = narrowed_ids(call, ids, stray_cell(call, watched=True))
        mine = tables.sort(narrow, Buckets(0, 1, experts), ids_spec.numel)
        everyones = tables.empty((call.size, experts), INT64)
        gather([framework.reshape(mine.counts, counts.shape)], [everyones])
        table = tables.empty((3, call.size, call.params["spare_experts"]), INT64)
        kernels.plan_loans(everyones, call.rank, call.params.get("slack", 0), table)
        servers = handle._ids = tables.empty(ids_spec.shape)
        kernels.assign_slots(narrow, mine.position, table, experts // call.size, servers)
        loans = kind(call, narrow, table)
        send([x, framework.cast(servers, ids_spec.dtype), *others, handle], outputs)
        handle._routing.loans = loans

    if resize := getattr(send, "resized", None):
        run.resized = lambda other: with_spares(other, resize(other), gather)  # type: ignore[attr-defined]
    return run


class Loans(ABC):
    """The tensors that it moves are dense, with an entry for each own expert or for each spare."""

    #: How many of this rank's spares may be at work. They come first.
    busy: int
    #: The rows that they serve, if the host knows.
    rows: int | None = None

    def __init__(self, call: Call, ids: Tensor) -> None:
        self._call, self._framework = call, call.framework
        self._local = call.params["num_experts"] // call.size
        #: This rank's int32 `[T, K]` ids as they were given, which order a token's sum.
        self.ids = ids

    @abstractmethod
    def lend(self, own: Tensors, borrowed: Tensors) -> None:
        """Collective: fills the first `busy` entries of each of `borrowed`."""

    @abstractmethod
    def repay(self, borrowed: Tensors, own: Tensors) -> None:
        """Collective: adds the spares' floats to their owners', by rising spare and then rank."""


class _KnownLoans(Loans):
    """The host has read the plan, so it moves the lent experts and nothing else."""

    def __init__(self, call: Call, ids: Tensor, table: Tensor) -> None:
        super().__init__(call, ids)
        lent, rows, _ = read_counts(call, table)
        self._mine = [expert for expert in lent[call.rank] if expert >= 0]
        self.busy, self.rows = len(self._mine), sum(rows[call.rank])
        first = call.rank * self._local
        #: For each spare that some rank uses: by borrower, the own expert that it serves.
        self._given = [
            {rank: e - first for rank, e in enumerate(column) if 0 <= e - first < self._local}
            for column in zip(*lent, strict=True)
            if max(column) >= 0
        ]

    def lend(self, own: Tensors, borrowed: Tensors) -> None:
        routes = [
            Route(index, index, self._regions(given, tensor), self._to_lender(spare, tensor))
            for index, tensor in enumerate(own)
            for spare, given in enumerate(self._given)
        ]
        if routes:
            self._exchange(own, borrowed, routes)

    def repay(self, borrowed: Tensors, own: Tensors) -> None:
        framework, experts, places = self._framework, list[int](), []
        for given in self._given:
            places.append({rank: len(experts) + i for i, rank in enumerate(given)})
            experts += given.values()
        routes = [
            Route(index, index, self._to_lender(spare, tensor), self._regions(place, tensor))
            for index, tensor in enumerate(own)
            for spare, place in enumerate(places)
        ]
        if not routes:
            return
        returned = [framework.empty(framework.spec(t).resized(0, len(experts))) for t in own]
        self._exchange(borrowed, returned, routes)
        for totals, parts in zip(own, returned, strict=True):
            for place, expert in enumerate(experts if 0 not in totals.shape else ()):
                framework.add_to(totals[expert : expert + 1], parts[place : place + 1])

    def _exchange(self, sources: Tensors, targets: Tensors, routes: list[Route]) -> None:
        specs = ([*map(self._framework.spec, side)] for side in (sources, targets))
        self._call.step("exchange", *specs, routes=routes)(sources, [*targets])

    def _to_lender(self, spare: int, like: Tensor) -> tuple[Region, ...]:
        entries = {self._mine[spare] // self._local: spare} if spare < self.busy else {}
        return self._regions(entries, like)

    def _regions(self, entries: dict[int, int], like: Tensor) -> tuple[Region, ...]:
        """By rank: that entry of a tensor, or nothing."""
        nbytes = _entry_bytes(self._framework.spec(like))
        return tuple(
            span(entries[rank] * nbytes, nbytes) if rank in entries else span(0, 0)
            for rank in range(self._call.size)
        )


class _HiddenLoans(Loans):
    """Only the device has the plan. So the entries move for one spare at a time."""

    def __init__(self, call: Call, ids: Tensor, table: Tensor) -> None:
        super().__init__(call, ids)
        self._table, self.busy = table, table.shape[2]

    def lend(self, own: Tensors, borrowed: Tensors) -> None:
        lenders, given, taken = self._lookups()
        choices = self._framework.dense(self._framework.namespace.stack([given, taken], 1))
        for source, target in zip(own, borrowed, strict=True):
            for spare, arrived in self._swaps(source, choices):
                entry = slice(spare, spare + 1)
                self._call.kernels.take_rows(arrived, lenders[entry], 1, 0, target[entry])

    def repay(self, borrowed: Tensors, own: Tensors) -> None:
        framework, (_, given, taken) = self._framework, self._lookups()
        choices = framework.dense(framework.namespace.stack([taken, given], 1))
        for source, target in zip(borrowed, own, strict=True):
            for spare, arrived in self._swaps(source, choices):
                totals = framework.reshape(target, (self._local, arrived.shape[1]))
                self._call.kernels.add_rows(arrived, given[spare], totals)

    def _lookups(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each spare's lender. By `[spare, rank]`, the own expert that we give, and our spare that
        takes one. All have -1 for none, and none is kept, as a graph's replay changes the plan.
        """
        framework, xp, rank = self._framework, self._framework.namespace, self._call.rank
        lent = framework.dense(framework.transpose(framework.cast(self._table[0], INT32)))
        # Paddle would take plain numbers through floats.
        none, local, mine = (xp.full_like(lent, n) for n in (-1, self._local, rank))
        owners = xp.where(lent > none, lent // local, none)
        given, lenders = (
            xp.where(owners == mine, lent % local, none),
            framework.dense(owners[:, rank]),
        )
        numbers = Tables(self._call).numbers(max(lent.shape))
        is_lender = lenders[:, None] == numbers[: self._call.size]
        return (
            lenders,
            framework.dense(given),
            xp.where(is_lender, numbers[: self.busy, None], none),
        )

    def _swaps(self, entries: Tensor, choices: Tensor) -> Iterator[tuple[int, Tensor]]:
        """For each spare in turn: the flattened entry that each rank has sent, if it has."""
        framework, call = self._framework, self._call
        spec = framework.spec(entries)
        if not spec.numel:
            return
        rows = spec.like((spec.shape[0], math.prod(spec.shape[1:])))
        inputs, room = [rows, spec.like((2, call.size), INT32)], rows.resized(0, call.size)
        swap, arrived = call.step("exchange_entries", inputs, [room]), framework.empty(room)
        for spare in range(self.busy):
            swap([framework.reshape(entries, rows.shape), choices[spare]], [arrived])
            yield spare, arrived


@portable("exchange_entries")
def _with_room_for_each_peer(call: Call) -> Runner:
    """The host cannot see the choices, so a row crosses whether or not it is chosen."""
    nbytes = _entry_bytes(call.inputs[0])
    counts = [int(peer != call.rank) for peer in range(call.size)]
    send = tuple(Region(peer, count, nbytes, nbytes) for peer, count in enumerate(counts))
    recv = tuple(span(peer * nbytes, count * nbytes) for peer, count in enumerate(counts))
    return call.step("exchange", call.inputs, call.outputs, routes=[Route(0, 0, send, recv, 1)])


def _entry_bytes(spec: Spec) -> int:
    return math.prod(spec.shape[1:]) * spec.dtype.itemsize
