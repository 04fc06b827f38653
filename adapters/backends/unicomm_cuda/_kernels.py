"""Launches the local kernels: those of kernels/cuda that include local.cuh."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from typing import Any

from _unicomm_shared.gpu.driver import gpu
from unicomm.plugin import (
    ACTIVATIONS,
    Buckets,
    Cell,
    Device,
    DType,
    Framework,
    Kernels,
    Spec,
    Tensor,
)

from ._compile import element_macros
from ._launch import Launch, float_word
from ._layout import ceil_div
from ._modules import kernel
from ._norm_backward import LONGEST_ROW_BYTES, NormBackward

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

_INT32 = DType("int32", 4)
_THREADS = 256
#: From here on, a row of the logits' gradient is written faster by twice the threads.
_LONG_ROW = 16384
_SORT_PART_ITEMS = 256
_SORT_COUNTERS = 16384
_BLOCKS_PER_PROCESSOR = 32
#: The kernels outside arithmetic.cu and routing.cu.
_MODULES = {
    **dict.fromkeys(["activate", "activate_backward", "weigh_backward"], "experts"),
    **dict.fromkeys(["zero_idle", "copy_span", "add_rows"], "experts"),
    **dict.fromkeys(["plan_loans", "assign_slots"], "spares"),
    **dict.fromkeys(["softmax_terms", "merge_softmax_terms", "cross_entropy_backward"], "softmax"),
}


class CudaKernels(Kernels):
    def __init__(self, framework: Framework, device: Device) -> None:
        super().__init__(framework, device)
        self._gpu = gpu(device.ordinal)
        self._functions: dict[tuple[str, DType | None], Any] = {}
        # Preparing one takes longer than using it.
        self._norm_backward = functools.lru_cache(64)(
            lambda thread, *kind: NormBackward(self, *kind)
        )

    def preload(self, dtype: DType, with_spares: bool) -> None:
        self._function("activate", dtype)
        self._function("running_totals", None)
        if with_spares:
            self._function("plan_loans", None)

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

    def quantize_fp8_summand(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        self._quantize("fp8_summand", x, round_up, data, scales)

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

    def rmsnorm_backward(
        self,
        h: Tensor,
        grad_normed: Tensor,
        grad_h: Tensor | None,
        weight: Tensor,
        weight_offset: float,
        eps: float,
    ) -> tuple[Tensor, Tensor] | None:
        spec = self.framework.spec(h)
        if spec.shape[-1] * spec.dtype.itemsize > LONGEST_ROW_BYTES:
            return None
        kind = spec, weight.dtype != h.dtype, weight_offset, eps
        return self._norm_backward(threading.get_ident(), *kind)(h, grad_normed, grad_h, weight)

    def merge_attention(self, partial: Tensor, stats: Tensor, out: Tensor) -> None:
        spec = self.framework.spec(out)
        (rows, width), blocks = spec.matrix, self._grid(spec.nbytes / 16)
        words = rows, partial.shape[-2], width
        self._launch("merge_attention", spec.dtype, blocks, (partial, stats, out), words)

    def weigh_backward(
        self, grad: Tensor, y: Tensor, weights: Tensor, grad_weights: Tensor | None
    ) -> None:
        spec, tensors = self.framework.spec(grad), (grad, y, weights, grad_weights)
        blocks = self._grid(32 * spec.matrix[0])
        self._launch("weigh_backward", spec.dtype, blocks, tensors, spec.matrix)

    def activate(
        self, activation: str, hidden: Tensor, weights: Tensor, used: Tensor, out: Tensor
    ) -> None:
        spec, tensors = self.framework.spec(out), (hidden, weights, used, out)
        words = *spec.shape, ACTIVATIONS.index(activation)
        self._launch("activate", spec.dtype, self._grid(spec.nbytes / 16), tensors, words)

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
        spec = self.framework.spec(grad)
        tensors = hidden, weights, used, grad, grad_hidden, grad_weights
        words, blocks = (*spec.shape, ACTIVATIONS.index(activation)), self._grid(32 * spec.shape[0])
        self._launch("activate_backward", spec.dtype, blocks, tensors, words)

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
        spec, tensors = self.framework.spec(logits), (logits, target, widths, terms, columns)
        rows, width = spec.matrix
        words = width, rank, widths.shape[0], ignore_index
        self._launch("softmax_terms", spec.dtype, rows, tensors, words)

    def merge_softmax_terms(
        self, terms: Tensor, columns: Tensor, loss: Tensor, peaks: Tensor, totals: Tensor
    ) -> None:
        spec, tensors = self.framework.spec(terms), (terms, columns, loss, peaks, totals)
        ranks, _, rows = spec.shape
        self._launch("merge_softmax_terms", spec.dtype, self._grid(rows), tensors, (ranks, rows))

    def cross_entropy_backward(
        self,
        logits: Tensor,
        peaks: Tensor,
        totals: Tensor,
        columns: Tensor,
        grad: Tensor,
        out: Tensor,
    ) -> None:
        spec, tensors = self.framework.spec(logits), (logits, peaks, totals, columns, grad, out)
        rows, width = spec.matrix
        threads = 2 * _THREADS if width >= _LONG_ROW else _THREADS
        self._launch("cross_entropy_backward", spec.dtype, rows, tensors, (width,), threads)

    def running_totals(self, counts: Tensor) -> Tensor:
        totals = self.framework.empty(Spec(tuple(counts.shape), _INT32, self.device))
        self._launch("running_totals", None, 1, (counts, totals), (counts.shape[0],), threads=32)
        return totals

    def zero_idle(self, ends: Tensor, out: Tensor) -> None:
        spec = self.framework.spec(out)
        width = spec.numel // spec.shape[0]
        blocks = min(self._grid(width / 8), int(self._gpu.processors))  # most calls find nothing
        self._launch("zero_idle", spec.dtype, blocks, (ends, out), (spec.shape[0], width))

    def copy_span(
        self, whole: Tensor, first: Tensor, end: Tensor, part: Tensor, to_part: bool
    ) -> None:
        spec, tensors = self.framework.spec(part), (whole, first, end, part)
        blocks = self._grid(spec.nbytes / 16)
        self._launch("copy_span", spec.dtype, blocks, tensors, (*spec.shape, to_part))

    def add_rows(self, rows: Tensor, index: Tensor, out: Tensor) -> None:
        spec = self.framework.spec(rows)
        blocks = self._grid(spec.shape[1] * spec.dtype.itemsize / 16)
        self._launch("add_rows", spec.dtype, blocks, (rows, index, out), spec.shape)

    def plan_loans(self, counts: Tensor, rank: int, slack: int, loans: Tensor) -> None:
        (size, experts), spares = counts.shape, loans.shape[2]
        scratch = self.framework.empty(self.framework.spec(counts).like([experts + 2 * size]))
        words = size, experts // size, spares, rank, slack
        self._launch("plan_loans", None, 1, (counts, scratch, loans), words)

    def assign_slots(
        self, ids: Tensor, position: Tensor, loans: Tensor, local: int, servers: Tensor
    ) -> None:
        (_, size, spares), slots = loans.shape, math.prod(ids.shape)
        tensors, words = (ids, position, servers, loans), (size, local, spares, slots)
        self._launch("assign_slots", None, self._grid(slots), tensors, words)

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
        launch = Launch(self._gpu, blocks, threads, [*self.pointers(*tensors), *words])
        launch(self._function(name, dtype), self.framework.stream(self.device))

    def _function(self, name: str, dtype: DType | None) -> Any:
        if (name, dtype) not in self._functions:
            module = _MODULES.get(name, "arithmetic" if dtype else "routing")
            macros = element_macros(dtype or BYTES)
            self._functions[name, dtype] = kernel(self._gpu, module, macros, name)
        return self._functions[name, dtype]
