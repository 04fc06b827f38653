"""Launches the local kernels: kernels/cuda/arithmetic.cu and routing.cu."""

from __future__ import annotations

import ctypes
import math
from typing import Any

from _unicomm_shared.gpu.driver import gpu
from unicomm.plugin import Buckets, Cell, Device, DType, Framework, Kernels, Tensor

from ._compile import element_macros
from ._launch import Launch, float_word
from ._layout import ceil_div
from ._modules import kernel

#: In the order of ReduceOp in numbers.cuh.
REDUCE_OPS = ("sum", "avg", "max", "min", "prod")
BYTES = DType("uint8", 1)
#: By `quant`: the struct in formats.cuh, and whether its scales round up.
FORMATS = {
    "mxfp8": ("mxfp8", False),
    "mxfp8_ceil": ("mxfp8", True),
    "fp8": ("fp8", False),
    "fp8_pow2": ("fp8", True),
}

_THREADS = 256
_SORT_PART_ITEMS = 256
_SORT_COUNTERS = 16384
_BLOCKS_PER_PROCESSOR = 32


class CudaKernels(Kernels):
    def __init__(self, framework: Framework, device: Device) -> None:
        super().__init__(framework, device)
        self._gpu = gpu(device.ordinal)
        self._functions: dict[tuple[str, DType | None], Any] = {}

    def cell(self) -> Cell:
        words, address = self._gpu.pinned_words(1)
        return Cell(ctypes.c_int64.from_buffer(words), address)

    def synchronize(self) -> None:
        self._gpu.wait([self.framework.stream(self.device)])

    def reduce(self, parts: Tensor, op: str, out: Tensor) -> None:
        spec = self.framework.spec(out)
        words = parts.shape[0], spec.numel, REDUCE_OPS.index(op)
        self._launch("reduce", spec.dtype, self._grid(spec.nbytes / 16), (parts, out), words)

    def narrow_ids(self, ids: Tensor, experts: int, out: Tensor, stray: Cell) -> None:
        spec = self.framework.spec(ids)
        words = stray.address, spec.numel, spec.dtype.itemsize == 8, experts
        self._launch("narrow_ids", None, self._grid(spec.numel), (ids, out), words)

    def sort_ids(
        self,
        ids: Tensor,
        buckets: Buckets,
        counts: Tensor,
        order: Tensor,
        position: Tensor,
        keys: Tensor | None,
    ) -> None:
        items = math.prod(position.shape)
        parts = max(1, min(ceil_div(items, _SORT_PART_ITEMS), _SORT_COUNTERS // buckets.number))
        table = self.framework.empty(
            self.framework.spec(order).like([buckets.number * (parts + 1)])
        )
        tensors = ids, counts, order, position, keys, table
        words = (*ids.shape, order.shape[0], *buckets, parts)
        blocks = ceil_div(32 * parts, _THREADS)
        self._launch("count_ids", None, blocks, tensors, words)
        self._launch("scan_ids", None, 1, tensors, words, threads=1024)
        self._launch("place_ids", None, blocks, tensors, words)

    def take_rows(self, rows: Tensor, index: Tensor, divisor: int, fill: int, out: Tensor) -> None:
        spec = self.framework.spec(out)
        if width := math.prod(rows.shape[1:]):
            row_bytes = width * spec.dtype.itemsize
            words = spec.numel // width, row_bytes, divisor, fill
            blocks = self._grid(spec.nbytes / math.gcd(row_bytes, 16))
            self._launch("take_rows", None, blocks, (rows, index, out), words)

    def sum_rows(
        self, rows: Tensor, index: Tensor, keys: Tensor | None, weights: Tensor | None, out: Tensor
    ) -> None:
        spec, (tokens, slots) = self.framework.spec(out), index.shape
        tensors = rows, index, keys, weights, out
        self._launch("sum_rows", spec.dtype, tokens, tensors, (slots, spec.shape[1]))

    def quantize(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        self._quantize("mxfp8", x, round_up, data, scales)

    def quantize_fp8(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        self._quantize("fp8", x, round_up, data, scales)

    def dequantize(
        self, data: Tensor, scales: Tensor, parts: int, divisor: int, out: Tensor
    ) -> None:
        self._dequantize("mxfp8", data, scales, parts, divisor, out)

    def dequantize_fp8(
        self, data: Tensor, scales: Tensor, parts: int, divisor: int, out: Tensor
    ) -> None:
        self._dequantize("fp8", data, scales, parts, divisor, out)

    def add_rmsnorm(
        self, total: Tensor, residual: Tensor, weight: Tensor, eps: float, normed: Tensor, h: Tensor
    ) -> None:
        spec = self.framework.spec(h)
        rows, width = spec.matrix
        words = residual.dtype != h.dtype, weight.dtype != h.dtype, width, float_word(eps)
        self._launch("add_rmsnorm", spec.dtype, rows, (total, residual, weight, normed, h), words)

    def merge_attention(self, partial: Tensor, stats: Tensor, out: Tensor) -> None:
        spec = self.framework.spec(out)
        (rows, width), blocks = spec.matrix, self._grid(spec.nbytes / 16)
        words = rows, partial.shape[-2], width
        self._launch("merge_attention", spec.dtype, blocks, (partial, stats, out), words)

    def _quantize(self, name: str, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        spec = self.framework.spec(x)
        words, grid = (
            (math.prod(scales.shape), spec.shape[-1], round_up),
            self._grid(spec.numel / 8),
        )
        self._launch(f"quantize_{name}", spec.dtype, grid, (x, data, scales), words)

    def _dequantize(
        self, name: str, data: Tensor, scales: Tensor, parts: int, divisor: int, out: Tensor
    ) -> None:
        spec, blocks = self.framework.spec(out), math.prod(scales.shape) // parts
        words, grid = (
            (blocks, spec.shape[-1], spec.numel, parts, divisor),
            self._grid(spec.numel / 8),
        )
        self._launch(f"dequantize_{name}", spec.dtype, grid, (data, scales, out), words)

    def _grid(self, items: float) -> int:
        """Blocks for a kernel that strides over its items."""
        return min(math.ceil(items / _THREADS), _BLOCKS_PER_PROCESSOR * int(self._gpu.processors))

    def _launch(
        self,
        name: str,
        dtype: DType | None,
        blocks: int,
        tensors: tuple[Tensor | None, ...],
        words: tuple[int, ...],
        threads: int = _THREADS,
    ) -> None:
        if not blocks:
            return
        if (name, dtype) not in self._functions:
            module, macros = "arithmetic" if dtype else "routing", element_macros(dtype or BYTES)
            self._functions[name, dtype] = kernel(self._gpu, module, macros, name)
        launch = Launch(self._gpu, blocks, threads, [*self.pointers(*tensors), *words])
        launch(self._functions[name, dtype], self.framework.stream(self.device))
