"""The GEMMs of a rank's experts, on the rows of an "expert" dispatch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import NamedTuple

from ..._contracts.backend import Call
from ..._contracts.spec import Tensor
from .routes import Routes, read_counts

Gemm = Callable[[Tensor, Tensor, Tensor], Tensor]
Memory = Callable[[], AbstractContextManager[object]]


class Stack(NamedTuple):
    """A matrix for each own expert, and one for each busy spare."""

    own: Tensor
    borrowed: Tensor | None = None
    #: To be called before `borrowed` is read.
    await_borrowed: Callable[[], None] = type(None)


def grouped_gemm_for(layer: Call) -> Gemm | None:
    """That of a call of `moe_mlp`, if it takes the own experts and the spares of both weights."""
    weights, spares = layer.inputs[3:], layer.params["spare_experts"]
    specs = [*weights, *(spec.resized(0, spares) for spec in weights if spares)]
    gemms = [*map(layer.kernels.grouped_gemm, specs)]
    return gemms[0] if all(gemms) else None


def expert_gemms(routes: Routes, counts: Tensor, gemm: Gemm | None) -> ExpertGemms:
    if gemm and routes.dims[0]:
        return _Grouped(routes, counts, gemm)
    return _OneByOne(routes, counts)


class ExpertGemms(ABC):
    """Rows that no expert has are not read, and may hold anything in a result."""

    def __init__(self, routes: Routes, counts: Tensor) -> None:
        call = self._call = routes.call
        self._framework, self._local = call.framework, call.params["num_experts"] // call.size
        self._busy = routes.loans.busy if routes.loans else 0
        self._ends = call.kernels.running_totals(counts)
        #: An int32 `[1]`: how many rows the experts have.
        self.used = self._ends[-1:]

    @abstractmethod
    def multiply(
        self, rows: Tensor, stack: Stack, transposed: bool, memory: Memory = nullcontext
    ) -> Tensor:
        """Each row times its expert's matrix, or its transpose, allocated within `memory`."""

    @abstractmethod
    def own_products(self, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right` over the rows of each own expert."""

    @abstractmethod
    def spare_products(self, left: Tensor, right: Tensor) -> Tensor:
        """The same for each busy spare."""


class _OneByOne(ExpertGemms):
    def __init__(self, routes: Routes, counts: Tensor) -> None:
        super().__init__(routes, counts)
        ends = read_counts(self._call, self._ends) if routes.dims[0] else [0] * counts.shape[0]
        spans = [slice(*bounds) for bounds in pairwise([0, *ends])]
        self._own, self._spare = spans[: self._local], spans[self._local :][: self._busy]

    def multiply(
        self, rows: Tensor, stack: Stack, transposed: bool, memory: Memory = nullcontext
    ) -> Tensor:
        framework = self._framework
        spec = framework.spec(rows).resized(1, stack.own.shape[1 if transposed else 2])
        if not (rows.shape[1] and spec.numel):
            stack.await_borrowed()
            return framework.zeros(spec)
        with memory():
            out = self._call.kernels.empty(spec)

        def through(matrices: Tensor, spans: list[slice]) -> None:
            for expert, span in enumerate(spans):
                if span.start < span.stop:
                    matrix = (
                        framework.transpose(matrices[expert]) if transposed else matrices[expert]
                    )
                    framework.matmul(rows[span], matrix, out[span])

        through(stack.own, self._own)
        stack.await_borrowed()
        through(stack.borrowed, self._spare)
        return out

    def own_products(self, left: Tensor, right: Tensor) -> Tensor:
        return self._products(left, right, self._own)

    def spare_products(self, left: Tensor, right: Tensor) -> Tensor:
        return self._products(left, right, self._spare)

    def _products(self, left: Tensor, right: Tensor, spans: list[slice]) -> Tensor:
        framework = self._framework
        spec = framework.spec(left).like((len(spans), left.shape[1], right.shape[1]))
        busy = [(expert, span) for expert, span in enumerate(spans) if span.start < span.stop]
        out = self._call.kernels.empty(spec) if len(busy) == len(spans) else framework.zeros(spec)
        for expert, span in busy if spec.numel else ():
            framework.matmul(framework.transpose(left[span]), right[span], out[expert])
        return out


class _Grouped(ExpertGemms):
    """A grouped GEMM starts at the first row, so the spares' rows take one of their own."""

    def __init__(self, routes: Routes, counts: Tensor, gemm: Gemm) -> None:
        super().__init__(routes, counts)
        self._gemm, self._own_ends = gemm, self._ends
        if not routes.loans:
            return
        local, limit, (rows,) = self._local, self._call.params["max_tokens"], routes.dims
        self._own_ends, self._first = self._ends[:local], self._ends[local - 1 : local]
        if self._busy:
            self._spare_ends = self._ends[local : local + self._busy] - self._first
        #: Where the spares' rows start, if the host knows.
        self._start = rows - routes.loans.rows if limit is None and routes.loans.rows else None
        # Spares fill a rank only up to the mean.
        self._most_spare_rows = (limit or 0) * self._call.inputs[1].shape[1]

    def multiply(
        self, rows: Tensor, stack: Stack, transposed: bool, memory: Memory = nullcontext
    ) -> Tensor:
        def through(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
            xp = self._framework.namespace
            return self._gemm(rows, xp.swapaxes(matrices, 1, 2) if transposed else matrices, ends)

        with memory():
            out = through(rows, stack.own, self._own_ends)
        stack.await_borrowed()
        if self._busy:
            part = through(self._spare_rows(rows), stack.borrowed, self._spare_ends)
            if self._start is None:
                self._call.kernels.copy_span(out, self._first, self.used, part, False)
            else:
                self._framework.copy(out[self._start :], part)
        return out

    def own_products(self, left: Tensor, right: Tensor) -> Tensor:
        return self._products(left, right, self._own_ends)

    def spare_products(self, left: Tensor, right: Tensor) -> Tensor:
        if not self._busy:
            shape = 0, left.shape[1], right.shape[1]
            return self._framework.empty(self._framework.spec(left).like(shape))
        return self._products(self._spare_rows(left), self._spare_rows(right), self._spare_ends)

    def _products(self, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        out = self._gemm(self._framework.transpose(left), right, ends)
        self._call.kernels.zero_idle(ends, out)  # on Blackwell, torch leaves those as they were
        return out

    def _spare_rows(self, rows: Tensor) -> Tensor:
        if self._start is not None:
            return rows[self._start :]
        part = self._framework.empty(self._framework.spec(rows).resized(0, self._most_spare_rows))
        self._call.kernels.copy_span(rows, self._first, self.used, part, True)
        return part
