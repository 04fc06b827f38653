"""Launches kernels/cuda/rmsnorm_backward.cu."""

from __future__ import annotations

from _unicomm_shared.gpu.driver import gpu
from unicomm.plugin import Kernels, Spec, Tensor, widened

from ._compile import element_macros
from ._launch import Launch, float_word
from ._layout import THREADS, VECTOR_BYTES, ceil_div
from ._modules import kernel

#: A thread keeps 16 vectors at most. Beyond 4 they spill from its registers.
LONGEST_ROW_BYTES = 16 * THREADS * VECTOR_BYTES
_MOST_BLOCKS_PER_PROCESSOR = 8


class NormBackward:
    """`Kernels.rmsnorm_backward` for one kind of call, and one thread at a time."""

    def __init__(
        self, kernels: Kernels, h: Spec, wide_weight: bool, weight_offset: float, eps: float
    ) -> None:
        self._kernels, device = kernels, gpu(h.device.ordinal)
        (rows, width), lanes, wide = h.matrix, VECTOR_BYTES // h.dtype.itemsize, widened(h.dtype)
        vectors = ceil_div(width, lanes)
        per_thread = ceil_div(vectors, THREADS)
        threads = 32 * ceil_div(vectors, 32 * per_thread)
        resident = min(2 * THREADS // threads, _MOST_BLOCKS_PER_PROCESSOR) if per_thread == 1 else 1
        # Each block writes a float32 row of sums, so it takes two rows once half the SMs have work.
        blocks = min(rows, max(rows, device.processors) // 2, resident * device.processors)

        parts = h.like([blocks, vectors * lanes], wide)
        grad_weight = h.like([width], wide if wide_weight else h.dtype)
        self._allocators = [*map(kernels.framework.allocator, (h, parts, grad_weight))]
        macros = {**element_macros(h.dtype), "VECTORS": per_thread, "THREADS": THREADS}
        self._by_rows, self._by_columns = (
            kernel(device, "rmsnorm_backward", macros, name)
            for name in ("rmsnorm_backward", "sum_weight_parts")
        )
        words = rows, width, wide_weight, float_word(eps), float_word(weight_offset)
        self._rows = Launch(device, blocks, threads, [*[0] * 6, *words])
        self._columns = Launch(device, ceil_div(width, 32), THREADS, [0, 0, blocks, *words[1:3]])

    def __call__(self, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        grad, _, grad_weight = outputs = [allocate() for allocate in self._allocators]
        addresses = self._kernels.pointers(*inputs, *outputs)
        self._rows.words[:6], self._columns.words[:2] = addresses[:6], addresses[5:]
        stream = self._kernels.framework.stream(self._kernels.device)
        self._rows(self._by_rows, stream)
        self._columns(self._by_columns, stream)
        return grad, grad_weight
