"""The steps around the experts' GEMMs, and the plan of spares, in a framework's own operations.

fallback_base.py has the rules that they follow.
"""

from __future__ import annotations

import math

from .._contracts.spec import FLOAT32, INT32, INT64, DType, Tensor, widened
from .fallback_base import TensorOpsKernels, plain

#: tanh's form of GELU is `g * sigmoid(_LINEAR * g + _CUBIC * g**3)`.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = _LINEAR * 0.044715


class ExpertKernels(TensorOpsKernels):
    @plain
    def weigh_backward(
        self, grad: Tensor, y: Tensor, weights: Tensor, grad_weights: Tensor | None
    ) -> None:
        spec = self.framework.spec(grad)
        if not spec.numel:
            if grad_weights is not None:
                self._fill(grad_weights, 0)
            return
        wide = widened(spec.dtype)
        rows = self._cast(grad, wide)
        counts = rows != self._number(0, wide)
        if grad_weights is not None:
            terms = self._where(counts, rows * self._cast(y, wide), 0)
            self._store(self._xp.sum(terms, -1), grad_weights)
        self._round(self._where(counts, rows * weights, 0), grad)

    @plain
    def activate(
        self, activation: str, hidden: Tensor, weights: Tensor, used: Tensor, out: Tensor
    ) -> None:
        if 0 not in out.shape:
            g, u, weights = self._halves(hidden, weights)
            self._round(g * self._gate(activation, g)[0] * u * weights, out)

    @plain
    def activate_backward(
        self,
        activation: str,
        hidden: Tensor,
        weights: Tensor,
        used: Tensor,
        grad: Tensor,
        grad_hidden: Tensor,
        grad_weights: Tensor,
    ) -> None:
        if 0 in grad.shape:
            self._fill(grad_weights, 0)
            return
        g, u, weights = self._halves(hidden, weights)
        share, slope = self._gate(activation, g)
        given, active = self._cast(grad, self.framework.spec(g).dtype), g * share
        product, weighted = active * u, given * weights
        self._store(self._cast(self._xp.sum(given * product, -1), FLOAT32), grad_weights)
        halves = [weighted * u * (share + g * slope), weighted * active]
        self._round(self._ops.concatenate(halves, 1), grad_hidden)
        self._round(product * weights, grad)

    @plain
    def copy_span(
        self, whole: Tensor, first: Tensor, end: Tensor, part: Tensor, to_part: bool
    ) -> None:
        source, target = (whole, part) if to_part else (part, whole)
        rows = self._ops.arange(target.shape[0])
        within = rows if to_part else rows - first
        inside = (within >= self._int(0)) & (within < end - first)
        picks = self._where(inside, rows + first if to_part else within, 0)
        self._store(self._choose(inside, self._ops.take(source, picks), target), target)

    @plain
    def add_rows(self, rows: Tensor, index: Tensor, out: Tensor) -> None:
        wide, targets = widened(self.framework.spec(out).dtype), self._ops.arange(out.shape[0])
        for row in range(rows.shape[0]):
            total = self._cast(out, wide)
            added = total + self._cast(rows[row : row + 1], wide)
            self._round(self._choose(targets == index[row : row + 1], added, total), out)

    @plain
    def zero_idle(self, ends: Tensor, out: Tensor) -> None:
        starts = self._ops.concatenate([self._ops.full([1], 0, INT32), ends], 0)[:-1]
        matrix = self._reshape(out, (out.shape[0], math.prod(out.shape[1:])))
        zero = self._number(0, self.framework.spec(out).dtype)
        self._store(self._choose(ends > starts, matrix, zero), out)

    @plain
    def plan_loans(self, counts: Tensor, rank: int, slack: int, loans: Tensor) -> None:
        """The plan of kernels/cuda/spares.h. It takes as many steps as any plan can need."""
        ops, xp, integer = self._ops, self._xp, self._int
        (size, experts), spares = counts.shape, loans.shape[2]
        counts, local = self._cast(counts, INT32), experts // size
        ranks, ids, numbers = ops.arange(size), ops.arange(experts), ops.arange(size * spares)
        owners, kept = ids // integer(local), self._sum(counts, 0)
        load, borrowed = self._sum(self._reshape(kept, (size, local)), 1), ranks - ranks
        mean = (self._sum(load) + integer(size - 1)) // integer(size)
        tolerated = mean + mean * integer(slack) // integer(100)
        table = [ops.full([size * spares], value, INT32) for value in (-1, 0, 0)]
        lender, borrower, is_filling = integer(0), integer(0), integer(0) > integer(0)
        for _ in range(size * spares):
            room = self._where(borrowed < integer(spares), self._most(mean - load, 0), 0)
            lender = xp.where(is_filling, lender, self._first_largest(load))
            borrower = xp.where(is_filling, borrower, self._first_largest(room))
            is_due = is_filling | (self._entry(load, ranks == lender) > tolerated)
            is_lent = ids == (
                expert := self._first_largest(self._where(owners == lender, kept, -1))
            )
            room, available = self._entry(room, ranks == borrower), self._entry(kept, is_lent)
            rows = self._where(is_due, xp.minimum(room, available), 0)
            is_borrower = (ranks == borrower) & (rows > integer(0))
            loan = borrower * integer(spares) + self._entry(borrowed, is_borrower)
            is_loan = (numbers == loan) & (rows > integer(0))
            fields = zip((expert, rows, available - rows), table, strict=True)
            table = [xp.where(is_loan, new, old) for new, old in fields]
            kept = xp.where(is_lent, kept - rows, kept)
            load = xp.where(is_borrower, load + rows, xp.where(ranks == lender, load - rows, load))
            borrowed = borrowed + self._cast(is_borrower, INT32)
            if spares >= local:
                is_filling = (rows > integer(0)) & (rows < room)
        lent, rows, first = table
        earlier = self._sum(self._choose(ranks < integer(rank), counts, integer(0)), 0)
        shift = ops.take(ops.cumsum(counts[rank]) - counts[rank] - earlier, self._most(lent, 0))
        first = self._where(lent >= integer(0), first + shift, 0)
        self._store(self._cast(ops.concatenate([lent, rows, first], 0), INT64), loans)

    @plain
    def assign_slots(
        self, ids: Tensor, position: Tensor, loans: Tensor, local: int, servers: Tensor
    ) -> None:
        if 0 in ids.shape:
            return
        integer, (_, size, spares) = self._int, loans.shape
        table = self._reshape(self._cast(loans, INT32), (3, size * spares))
        ids, numbers = self._flat(ids), self._ops.arange(size * spares)
        within = self._flat(position)[:, None] - table[2]
        hits = (ids[:, None] == table[0]) & (within >= integer(0)) & (within < table[1])
        as_server = numbers + (numbers // integer(spares) + integer(1)) * integer(local)
        spare = self._ops.largest(self._where(hits, as_server, -1), 1)
        own = ids + self._most(ids, 0) // integer(local) * integer(spares)
        self._store(self._xp.where(spare >= integer(0), spare, own), servers)

    def _halves(self, hidden: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        wide, width = widened(self.framework.spec(hidden).dtype), hidden.shape[1] // 2
        hidden = self._cast(hidden, wide)
        return hidden[:, :width], hidden[:, width:], self._cast(weights, wide)

    def _gate(self, activation: str, g: Tensor) -> tuple[Tensor, Tensor]:
        """The share of `g` that passes, and the share's derivative."""
        xp, dtype = self._xp, self.framework.spec(g).dtype
        one, half = self._numbers(dtype, 1, 0.5)
        if activation == "gelu":
            scale, peak = self._numbers(dtype, math.sqrt(0.5), 1 / math.sqrt(2 * math.pi))
            return half * (one + xp.erf(g * scale)), peak * xp.exp(-half * g * g)
        if activation == "silu":
            share = one / (one + xp.exp(-g))
            return share, share * (one - share)
        linear, cubic, tripled = self._numbers(dtype, _LINEAR, _CUBIC, 3 * _CUBIC)
        share = one / (one + xp.exp(-g * (linear + cubic * g * g)))
        return share, share * (one - share) * (linear + tripled * g * g)

    def _numbers(self, dtype: DType, *values: float) -> list[Tensor]:
        return [self._number(value, dtype) for value in values]

    def _choose(self, by_row: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        return self._xp.where(by_row[:, None], yes, no)

    def _sum(self, integers: Tensor, dim: int = 0) -> Tensor:
        return self._cast(self._xp.sum(integers, dim), INT32)

    def _entry(self, vector: Tensor, is_it: Tensor) -> Tensor:
        return self._sum(self._where(is_it, vector, 0))

    def _first_largest(self, vector: Tensor) -> Tensor:
        length = self._int(vector.shape[0])
        from_end = length - self._ops.arange(vector.shape[0])
        is_largest = vector == self._ops.largest(vector, 0)
        return length - self._ops.largest(self._where(is_largest, from_end, 0), 0)
