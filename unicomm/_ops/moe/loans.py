"""Spare experts: which ones a dispatch lends, and how their weights and gradients travel."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ..._contracts.backend import Call, Region, Route, Runner
from ..._contracts.kernels import Buckets
from ..._contracts.op import Tensors
from ..._contracts.spec import INT32, INT64, Spec, Tensor
from ..exchange import span
from .ids import host_checks_ids, narrowed_ids, stray_cell
from .routes import read_counts
from .tables import Tables


def with_spares(call: Call, send: Runner) -> Runner:
    """A dispatch that plans the loans, and has `send` take each slot to whoever serves it."""
    framework, experts, ids_spec = call.framework, call.params["num_experts"], call.inputs[1]
    counts = ids_spec.like((1, experts), INT64)
    gather = call.step("all_gather", [counts], [counts.resized(0, call.size)])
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

    def _exchange(self, sources: Tensors, targets: Tensors, routes: list[Route]) -> None:
        specs = ([*map(self._framework.spec, side)] for side in (sources, targets))
        self._call.step("exchange", *specs, routes=routes)(sources, [*targets])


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
    """Only the device has the plan. For one spare at a time, each peer gets room for an entry."""

    def __init__(self, call: Call, ids: Tensor, table: Tensor) -> None:
        super().__init__(call, ids)
        self._table, self.busy = table, table.shape[2]

    def lend(self, own: Tensors, borrowed: Tensors) -> None:
        given, lenders = self._lookups()
        for source, target in zip(own, borrowed, strict=True):
            for spare in range(self.busy if 0 not in source.shape else 0):
                arrived, entry = self._swap(source, given[spare]), slice(spare, spare + 1)
                self._call.kernels.take_rows(arrived, lenders[entry], 1, 0, target[entry])

    def repay(self, borrowed: Tensors, own: Tensors) -> None:
        framework, xp = self._framework, self._framework.namespace
        given, lenders = self._lookups()
        is_lender = lenders[:, None] == Tables(self._call).numbers(self._call.size)
        picks = framework.cast(is_lender, INT32) - xp.full_like(given, 1)
        for source, target in zip(borrowed, own, strict=True):
            for spare in range(self.busy if 0 not in source.shape else 0):
                arrived = self._swap(source[spare : spare + 1], picks[spare])
                totals = framework.reshape(target, (self._local, arrived.shape[1]))
                self._call.kernels.add_rows(arrived, given[spare], totals)

    def _lookups(self) -> tuple[Tensor, Tensor]:
        """The own expert that each `[spare, rank]` serves, and the lender of each of our spares.

        Both have -1 for none. They are not kept, as a graph's replay changes the plan.
        """
        framework, xp, rank = self._framework, self._framework.namespace, self._call.rank
        lent = framework.dense(framework.transpose(framework.cast(self._table[0], INT32)))
        # Paddle would take plain numbers through floats.
        none, local, mine = (xp.full_like(lent, n) for n in (-1, self._local, rank))
        owners = xp.where(lent > none, lent // local, none)
        given = framework.dense(xp.where(owners == mine, lent % local, none))
        return given, framework.dense(owners[:, rank])

    def _swap(self, entries: Tensor, picks: Tensor) -> Tensor:
        """Sends each peer the entry that it picks. Returns what each rank has sent, flattened."""
        framework, call = self._framework, self._call
        spec = framework.spec(entries)
        nbytes, width = _entry_bytes(spec), math.prod(spec.shape[1:])
        arrived = framework.empty(spec.like((call.size, width)))
        counts = [int(peer != call.rank) for peer in range(call.size)]
        send = tuple(Region(peer, count, nbytes, nbytes) for peer, count in enumerate(counts))
        recv = tuple(span(peer * nbytes, count * nbytes) for peer, count in enumerate(counts))
        rows = framework.reshape(entries, (spec.shape[0], width))
        self._exchange([rows, picks], [arrived], [Route(0, 0, send, recv, 1)])
        return arrived


def _entry_bytes(spec: Spec) -> int:
    return math.prod(spec.shape[1:]) * spec.dtype.itemsize
