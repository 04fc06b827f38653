from __future__ import annotations

import copy
import ctypes
import math
from typing import Any

from unicomm.plugin import Buckets, Cell, Device, Framework, Kernels, Spec, Tensor, widened

from . import _engine
from ._threads import threads_for

_HUGE_PAGES_FROM = 4 << 20
#: The norm's weight gradient is summed in runs of at least so many rows, which threads share.
_ROWS_A_PART, _MOST_PARTS = 16, 64


def _dtype(spec: Spec) -> Any:
    return _engine.DType[spec.dtype.name]


class CpuKernels(Kernels):
    def __init__(self, framework: Framework, device: Device) -> None:
        super().__init__(framework, device)
        self._configured: int | None = None
        self._variants: dict[int | None, CpuKernels] = {None: self}

    def with_threads(self, threads: int | None) -> Kernels:
        if threads not in self._variants:
            variant = copy.copy(self)
            variant._configured = threads
            self._variants[threads] = variant
        return self._variants[threads]

    @property
    def _threads(self) -> Any:
        """Not kept, as a later group may leave this process fewer cores."""
        return threads_for(self.framework, self._configured)

    def empty(self, spec: Spec) -> Tensor:
        tensor = self.framework.empty(spec)
        if spec.nbytes >= _HUGE_PAGES_FROM:  # faulting in small pages takes longer than the copy
            _engine.prefer_huge_pages(self.framework.pointer(tensor), spec.nbytes)
        return tensor

    def cell(self) -> Cell:
        value = ctypes.c_int64()
        return Cell(value, ctypes.addressof(value))

    def synchronize(self) -> None:
        pass

    def reduce(self, parts: Tensor, op: str, out: Tensor) -> None:
        spec, (source, target) = self.framework.spec(out), self.pointers(parts, out)
        _engine.reduce(
            self._threads,
            _dtype(spec),
            _engine.ReduceOp[op],
            source,
            parts.shape[0],
            spec.nbytes,
            target,
        )

    def narrow_ids(self, ids: Tensor, experts: int, out: Tensor, stray: Cell) -> None:
        spec, (source, target) = self.framework.spec(ids), self.pointers(ids, out)
        wide = spec.dtype.itemsize == 8
        _engine.narrow_ids(source, wide, spec.numel, experts, target, stray.address)

    def sort_ids(
        self,
        ids: Tensor,
        buckets: Buckets,
        counts: Tensor,
        order: Tensor,
        position: Tensor,
        keys: Tensor | None,
    ) -> None:
        _engine.sort_ids(
            *self.pointers(ids),
            *ids.shape,
            _engine.Buckets(*buckets),
            *self.pointers(counts, order),
            order.shape[0],
            *self.pointers(position, keys),
        )

    def take_rows(self, rows: Tensor, index: Tensor, divisor: int, fill: int, out: Tensor) -> None:
        spec, (source, picks, target) = self.framework.spec(out), self.pointers(rows, index, out)
        if width := math.prod(rows.shape[1:]):
            row_bytes, length = width * spec.dtype.itemsize, spec.numel // width
            _engine.take_rows(
                self._threads, source, row_bytes, picks, length, divisor, fill, target
            )

    def sum_rows(
        self, rows: Tensor, index: Tensor, keys: Tensor | None, weights: Tensor | None, out: Tensor
    ) -> None:
        spec = self.framework.spec(out)
        _engine.sum_rows(
            self._threads,
            _dtype(spec),
            *self.pointers(rows),
            spec.shape[1],
            *self.pointers(index, keys, weights),
            *index.shape,
            *self.pointers(out),
        )

    def quantize(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        spec, (source, *targets) = self.framework.spec(x), self.pointers(x, data, scales)
        _engine.quantize(self._threads, _dtype(spec), source, *spec.matrix, round_up, *targets)

    def dequantize(
        self, data: Tensor, scales: Tensor, parts: int, divisor: int, out: Tensor
    ) -> None:
        spec, (*sources, target) = self.framework.spec(out), self.pointers(data, scales, out)
        _engine.dequantize(
            self._threads, _dtype(spec), *sources, parts, *spec.matrix, divisor, target
        )

    def quantize_fp8(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        self._quantize_fp8(x, round_up, False, data, scales)

    def quantize_fp8_summand(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        self._quantize_fp8(x, round_up, True, data, scales)

    def _quantize_fp8(self, x: Tensor, round_up: bool, keeps_tiny: bool, *outputs: Tensor) -> None:
        spec, (source, *targets) = self.framework.spec(x), self.pointers(x, *outputs)
        _engine.quantize_fp8(
            self._threads, _dtype(spec), source, *spec.matrix, round_up, keeps_tiny, *targets
        )

    def dequantize_fp8(
        self, data: Tensor, scales: Tensor, parts: int, divisor: int, out: Tensor
    ) -> None:
        spec, (*sources, target) = self.framework.spec(out), self.pointers(data, scales, out)
        _engine.dequantize_fp8(
            self._threads, _dtype(spec), *sources, parts, *spec.matrix, divisor, target
        )

    def add_rmsnorm(
        self, total: Tensor, residual: Tensor, weight: Tensor, eps: float, normed: Tensor, h: Tensor
    ) -> None:
        spec = self.framework.spec(h)
        _engine.add_rmsnorm(
            self._threads,
            _dtype(spec),
            *self.pointers(total, residual),
            residual.dtype != h.dtype,
            *self.pointers(weight),
            weight.dtype != h.dtype,
            *spec.matrix,
            eps,
            *self.pointers(normed, h),
        )

    def rmsnorm_backward(
        self,
        h: Tensor,
        grad_normed: Tensor,
        grad_h: Tensor | None,
        weight: Tensor,
        weight_offset: float,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        spec = self.framework.spec(h)
        (rows, width), wide = spec.matrix, widened(spec.dtype)
        count = min(max(rows // _ROWS_A_PART, 1), _MOST_PARTS)
        grad, parts = self.empty(spec), self.empty(spec.like([count, width], wide))
        _engine.rmsnorm_backward(
            self._threads,
            _dtype(spec),
            *self.pointers(h, grad_normed, grad_h, weight),
            weight.dtype != h.dtype,
            *(weight_offset, rows, width, eps, count),
            *self.pointers(grad, parts),
        )
        if count == 1:
            return grad, self.framework.reshape(parts, (width,))
        self.reduce(parts, "sum", grad_weight := self.empty(spec.like([width], wide)))
        return grad, grad_weight

    def softmax_terms(
        self,
        logits: Tensor,
        target: Tensor,
        widths: Tensor,
        rank: int,
        ignore_index: int,
        terms: Tensor,
        columns: Tensor,
    ) -> None:
        spec = self.framework.spec(logits)
        _engine.softmax_terms(
            self._threads,
            _dtype(spec),
            *self.pointers(logits, target, widths),
            *(rank, widths.shape[0], ignore_index, *spec.matrix),
            *self.pointers(terms, columns),
        )

    def merge_softmax_terms(
        self, terms: Tensor, columns: Tensor, loss: Tensor, peaks: Tensor, totals: Tensor
    ) -> None:
        spec = self.framework.spec(terms)
        ranks, _, rows = spec.shape
        sources, targets = self.pointers(terms, columns), self.pointers(loss, peaks, totals)
        _engine.merge_softmax_terms(_dtype(spec), *sources, ranks, rows, *targets)

    def cross_entropy_backward(
        self,
        logits: Tensor,
        peaks: Tensor,
        totals: Tensor,
        columns: Tensor,
        grad: Tensor,
        out: Tensor,
    ) -> None:
        spec = self.framework.spec(logits)
        pointers = self.pointers(logits, peaks, totals, columns, grad, out)
        _engine.cross_entropy_backward(self._threads, _dtype(spec), *pointers, *spec.matrix)

    def merge_attention(self, partial: Tensor, stats: Tensor, out: Tensor) -> None:
        spec, (*sources, target) = self.framework.spec(out), self.pointers(partial, stats, out)
        rows, width = spec.matrix
        _engine.merge_attention(
            self._threads, _dtype(spec), *sources, rows, partial.shape[-2], width, target
        )

    def weigh_backward(
        self, grad: Tensor, y: Tensor, weights: Tensor, grad_weights: Tensor | None
    ) -> None:
        spec, pointers = self.framework.spec(grad), self.pointers(grad, y, weights, grad_weights)
        _engine.weigh_backward(self._threads, _dtype(spec), *pointers, *spec.matrix)

    def activate(
        self, activation: str, hidden: Tensor, weights: Tensor, used: Tensor, out: Tensor
    ) -> None:
        spec, kind = self.framework.spec(out), _engine.Activation[activation]
        words = *self.pointers(hidden, weights, out), *used.tolist(), spec.shape[1]
        _engine.activate(self._threads, _dtype(spec), kind, *words)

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
        spec, kind = self.framework.spec(grad), _engine.Activation[activation]
        pointers = self.pointers(hidden, weights, grad, grad_hidden, grad_weights)
        words = *pointers, *used.tolist(), spec.shape[1]
        _engine.activate_backward(self._threads, _dtype(spec), kind, *words)

    def plan_loans(self, counts: Tensor, rank: int, slack: int, loans: Tensor) -> None:
        _, size, spares = loans.shape
        _engine.plan_loans(
            *self.pointers(counts, loans), size, counts.shape[1] // size, spares, rank, slack
        )

    def assign_slots(
        self, ids: Tensor, position: Tensor, loans: Tensor, local: int, servers: Tensor
    ) -> None:
        (_, size, spares), pointers = loans.shape, self.pointers(ids, position, servers, loans)
        _engine.assign_slots(*pointers, size, local, spares, math.prod(ids.shape))
