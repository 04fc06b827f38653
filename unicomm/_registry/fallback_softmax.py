"""A cross-entropy's passes over its logits, in a framework's own operations.

fallback_base.py has the rules that they follow. They take a few rows at a time, as whole logits are
often a model's largest tensor, and each operation would make a float32 copy.
"""

from __future__ import annotations

from collections.abc import Iterator

from .._contracts.kernels import ELSEWHERE, IGNORED
from .._contracts.spec import CPU, INT32, INT64, Tensor, widened
from .fallback_base import TensorOpsKernels, plain

#: The most elements at a time: on CPU they stay in the cache, and elsewhere they outlast a launch.
_ON_CPU, _ON_A_DEVICE = 1 << 17, 1 << 23
#: The lowest finite float, by its size.
_LOWEST = {4: -3.4028234663852886e38, 8: -1.7976931348623157e308}


class SoftmaxKernels(TensorOpsKernels):
    @plain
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
        xp, wide, width = self._xp, self.framework.spec(terms).dtype, logits.shape[-1]
        if not columns.shape[0]:
            return
        ids, ends, zero = self._flat(target), self._ops.cumsum(widths), self._number(0, INT64)
        own = ids - (ends[rank] - widths[rank])
        counts = ids != self._number(ignore_index, INT64)
        is_mine = counts & (own >= zero) & (own < widths[rank])
        is_stray = counts & ((ids < zero) | (ids >= ends[-1]))
        own = self._where(is_mine, self._cast(own, INT32), ELSEWHERE)
        self._store(self._where(counts, own, IGNORED), columns)
        lowest, found = self._number(_LOWEST[wide.itemsize], wide), terms[0]
        for rows, x in self._pieces(logits):
            peak = xp.maximum(self._ops.largest(x, 1), lowest)
            index = self._ops.arange(x.shape[0]) * self._int(width) + self._most(own[rows], 0)
            index = self._where(is_stray[rows], x.shape[0] * width, index)  # which `take` refuses
            chosen = self._where(is_mine[rows], self._ops.take(self._flat(x), index), 0)
            total = xp.sum(xp.exp(x - self._column(peak)), -1)
            for place, term in enumerate((peak, total, chosen)):
                self._store(term, found[place][rows])

    @plain
    def merge_softmax_terms(
        self, terms: Tensor, columns: Tensor, loss: Tensor, peaks: Tensor, totals: Tensor
    ) -> None:
        if not columns.shape[0]:
            return
        xp, peak = self._xp, self._ops.largest(terms[:, 0], 0)
        total = xp.sum(terms[:, 1] * xp.exp(terms[:, 0] - peak), 0)
        losses = xp.log(total) - (xp.sum(terms[:, 2], 0) - peak)
        self._store(self._where(columns != self._int(IGNORED), losses, 0), loss)
        self._store(peak, peaks)
        self._store(total, totals)

    @plain
    def cross_entropy_backward(
        self,
        logits: Tensor,
        peaks: Tensor,
        totals: Tensor,
        columns: Tensor,
        grad: Tensor,
        out: Tensor,
    ) -> None:
        spec, numbers = self.framework.spec(out), self._ops.arange(logits.shape[-1])
        grad, out = self._flat(grad), self._reshape(out, spec.matrix)
        for rows, x in self._pieces(logits):
            peak, total, column, factor = (
                self._column(vector[rows]) for vector in (peaks, totals, columns, grad)
            )
            slopes = self._xp.exp(x - peak) * (factor / total)
            slopes = self._xp.where(numbers == column, slopes - factor, slopes)
            slopes = self._where(column != self._int(IGNORED), slopes, 0)
            is_half = spec.dtype.itemsize == 2
            self._store(self._ops.narrow(slopes, spec.dtype) if is_half else slopes, out[rows])

    def _pieces(self, logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
        spec = self.framework.spec(logits)
        (count, width), matrix = spec.matrix, self._reshape(logits, spec.matrix)
        step = max((_ON_CPU if self.device == CPU else _ON_A_DEVICE) // width, 1)
        for first in range(0, count, step):
            rows = slice(first, min(first + step, count))
            yield rows, self._cast(matrix[rows], widened(spec.dtype))

    def _column(self, vector: Tensor) -> Tensor:
        return self._reshape(vector, (vector.shape[0], 1))
