"""A cross-entropy's passes over its logits, in a framework's own operations.

fallback_base.py has the rules that they follow. They take a few rows at a time, as whole logits are
often a model's largest tensor, and each operation would make a float32 copy.
"""

from __future__ import annotations

from collections.abc import Iterator

from .._contracts.spec import CPU, Tensor, widened
from .fallback_base import TensorOpsKernels, plain

#: The most elements at a time: on CPU they stay in the cache, and elsewhere they outlast a launch.
_ON_CPU, _ON_A_DEVICE = 1 << 17, 1 << 23
#: The lowest finite float, by its size.
_LOWEST = {4: -3.4028234663852886e38, 8: -1.7976931348623157e308}


class SoftmaxKernels(TensorOpsKernels):
    @plain
    def sum_exponentials(self, logits: Tensor, peaks: Tensor, totals: Tensor) -> None:
        xp, wide = self._xp, self.framework.spec(peaks).dtype
        lowest = self._number(_LOWEST[wide.itemsize], wide)
        for rows, x in self._pieces(logits):
            peak = xp.maximum(self._ops.largest(x, 1), lowest)
            self._store(peak, peaks[rows])
            self._store(xp.sum(xp.exp(x - self._column(peak)), -1), totals[rows])

    @plain
    def sum_exponentials_backward(
        self,
        logits: Tensor,
        peaks: Tensor,
        scales: Tensor,
        columns: Tensor,
        addends: Tensor,
        out: Tensor,
    ) -> None:
        dtype, numbers = self.framework.spec(out).dtype, self._ops.arange(logits.shape[1])
        for rows, x in self._pieces(logits):
            peak, scale, chosen, addend = (
                self._column(vector[rows]) for vector in (peaks, scales, columns, addends)
            )
            grad = self._xp.exp(x - peak) * scale
            grad = self._xp.where(numbers == chosen, grad + addend, grad)
            self._store(self._ops.narrow(grad, dtype) if dtype.itemsize == 2 else grad, out[rows])

    def _pieces(self, logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
        spec = self.framework.spec(logits)
        count, width = spec.shape
        step = max((_ON_CPU if self.device == CPU else _ON_A_DEVICE) // width, 1)
        for first in range(0, count, step):
            rows = slice(first, min(first + step, count))
            yield rows, self._cast(logits[rows], widened(spec.dtype))

    def _column(self, vector: Tensor) -> Tensor:
        return self._reshape(vector, (vector.shape[0], 1))
