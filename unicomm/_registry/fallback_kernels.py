"""The local steps in a framework's own operations, for a device that has no kernels of ours.

fallback_base.py has the rules that they follow.
"""

from __future__ import annotations

import ctypes
import math
from typing import cast

from .._contracts.kernels import Buckets, Cell
from .._contracts.spec import FLOAT32, FLOATS, INT32, INT64, UINT8, Tensor, widened
from .fallback_base import WORDS, plain
from .fallback_experts import ExpertKernels
from .fallback_formats import FormatKernels
from .fallback_softmax import SoftmaxKernels


class _Mirror(ctypes.c_int64):
    """The host's copy of an integer that is kept on the device."""

    on_host: Tensor
    on_device: Tensor


class FrameworkKernels(FormatKernels, ExpertKernels, SoftmaxKernels):
    """The local steps in the framework's own operations. A plugin may replace some of them.

    Reductions, quantising and MoE have the bits of unicomm's kernels, unless the device flushes
    subnormals or saturates. RMSNorm, the attention merge, activations and the routing weights'
    gradients agree within rounding. The device needs no float8, shifts or unsigned types above 8
    bits, and float64 only for float64 tensors. A plan of spares takes about 60 operations for each.

    Only 8 bytes go to the host, after each dispatch, to tell of an id out of range. Nothing waits
    for them under `max_tokens`, but Ascend's runtime may with Paddle, which has no pinned memory
    there. The `host` of a cell has the tensors of `_Mirror`.
    """

    @plain
    def cell(self) -> Cell:
        word = self._ops.host_word()
        mirror = _Mirror.from_address(self.framework.pointer(word))
        mirror.on_host, mirror.on_device = word, self._ops.full([1], 0, INT64)
        return Cell(mirror, ctypes.addressof(mirror))

    @plain
    def clear(self, cell: Cell) -> None:
        super().clear(cell)
        cast(_Mirror, cell.host).on_device = self._ops.full([1], 0, INT64)

    def synchronize(self) -> None:
        self._ops.synchronize()

    @plain
    def reduce(self, parts: Tensor, op: str, out: Tensor) -> None:
        spec = self.framework.spec(out)
        if not spec.numel:
            return
        parts = self._reshape(parts, (parts.shape[0], spec.numel))
        if spec.dtype not in FLOATS:
            self._reduce_integers(parts, op, out)
            return
        wide = widened(spec.dtype)
        total = self._fold(self._cast(parts, wide), op)
        self._round(total / self._number(parts.shape[0], wide) if op == "avg" else total, out)

    @plain
    def narrow_ids(self, ids: Tensor, experts: int, out: Tensor, stray: Cell) -> None:
        spec, mirror = self.framework.spec(ids), cast(_Mirror, stray.host)
        if not spec.numel:
            return
        ids, unused = self._flat(ids), self._number(-1, spec.dtype)
        valid = (ids >= unused) & (ids < self._number(experts, spec.dtype))
        self._store(self._cast(self._xp.where(valid, ids, unused), INT32), out)
        # The device keeps the id, or a later call could erase it before the host has looked.
        last = self._ops.largest(
            self._where(valid, 0, self._ops.arange(spec.numel) + self._int(1)), 0
        )
        known = self._ops.concatenate([mirror.on_device, self._cast(ids, INT64)], 0)
        self._store(self._ops.take(known, self._reshape(last, (1,))), mirror.on_device)
        self._ops.post(mirror.on_host, mirror.on_device)

    @plain
    def sort_ids(
        self,
        ids: Tensor,
        buckets: Buckets,
        counts: Tensor,
        order: Tensor,
        position: Tensor,
        keys: Tensor | None,
    ) -> None:
        ops, integer, number, length = self._ops, self._int, buckets.number, order.shape[0]
        if 0 in ids.shape:
            for tensor, value in ((counts, 0), (order, -1), (position, -1), (keys, -1)):
                if tensor is not None:
                    self._fill(tensor, value)
            return
        bucket = self._buckets(ids, buckets)
        size = bucket.shape[0]
        items, used = ops.arange(size), bucket < integer(number)
        sizes = ops.add_at(number + 1, bucket, ops.full([size], 1, INT32))
        place = ops.add_at(size, self._argsort(bucket), items)
        if buckets.capacity:
            gaps = ops.arange(number + 1) * integer(buckets.capacity) - (ops.cumsum(sizes) - sizes)
            place = place + ops.take(gaps, bucket)
        if buckets.by_token:
            items = items // integer(number)
        placed = used & (place < integer(length))
        # The other items add 0, each at a place of its own where possible.
        target = self._xp.where(placed, place, self._least(items, length))
        entries = self._where(placed, items + integer(1), 0)
        self._store(ops.add_at(length + 1, target, entries)[:length] - integer(1), order)
        self._store(self._cast(sizes[:number], INT64), counts)
        self._store(self._where(placed, place, -1), position)
        if keys is not None:
            self._store(self._where(used, bucket, -1), keys)

    @plain
    def take_rows(self, rows: Tensor, index: Tensor, divisor: int, fill: int, out: Tensor) -> None:
        spec, width = self.framework.spec(out), math.prod(rows.shape[1:])
        if not spec.numel:
            return
        index = self._flat(index)[: spec.numel // width]
        if divisor != 1:
            index = self._where(index < self._int(0), -1, index // self._int(divisor))
        self._store(self._ops.take(self._padded(rows, fill), self._or_last(index, rows)), out)

    @plain
    def sum_rows(
        self, rows: Tensor, index: Tensor, keys: Tensor | None, weights: Tensor | None, out: Tensor
    ) -> None:
        ops, spec, (tokens, slots) = self._ops, self.framework.spec(out), index.shape
        if not (spec.numel and slots):
            self._fill(out, 0)
            return
        if keys is not None:
            starts = self._reshape(ops.arange(tokens) * self._int(slots), (tokens, 1))
            index = ops.take(self._flat(index), self._flat(self._argsort(keys) + starts))
        index = self._or_last(self._reshape(index, (tokens, slots)), rows)
        # An unused slot adds a row of zeros. That changes no sum, as one from +0 is never -0.
        wide, rows = widened(spec.dtype), self._padded(rows, 0)
        if weights is not None:
            weights = self._cast(ops.view(self._padded(weights, 0), FLOAT32), wide)
        total = self._number(0, wide)
        for slot in range(slots):
            picks = self.framework.dense(index[:, slot])
            term = self._cast(ops.view(ops.take(rows, picks), spec.dtype), wide)
            total = total + (term if weights is None else term * ops.take(weights, picks))
        self._round(total, out)

    @plain
    def add_rmsnorm(
        self, total: Tensor, residual: Tensor, weight: Tensor, eps: float, normed: Tensor, h: Tensor
    ) -> None:
        spec = self.framework.spec(h)
        if not spec.numel:
            return
        wide = widened(spec.dtype)
        residual = self._cast(self._reshape(residual, spec.matrix), wide)
        added = self._reshape(total, spec.matrix) + residual
        mean = self._xp.sum(added * added, -1)[..., None] / self._number(spec.shape[-1], wide)
        unit = added / self._xp.sqrt(mean + self._number(eps, wide))
        self._round(unit * self._cast(weight, wide), normed)
        self._round(added, h)

    @plain
    def merge_attention(self, partial: Tensor, stats: Tensor, out: Tensor) -> None:
        spec, xp, shards = self.framework.spec(out), self._xp, partial.shape[-2]
        if not spec.numel:
            return
        (rows, width), wide = spec.matrix, widened(spec.dtype)
        stats = self._reshape(stats, (rows, shards, 2))
        peak, mass = stats[:, :, :1], stats[:, :, 1:]
        used = (mass != self._number(0, FLOAT32)) & (peak != self._number(-math.inf, FLOAT32))
        largest = self._ops.largest(self._where(used, peak, -math.inf), 1)[:, None]
        weights = self._where(used, mass * xp.exp(peak - largest), 0)
        weights = self._cast(weights / xp.sum(weights, 1)[:, None], wide)
        terms = self._cast(self._reshape(partial, (rows, shards, width)), wide) * weights
        # An ignored shard may hold NaN, which a zero weight would not remove.
        self._round(xp.sum(self._where(used, terms, 0), 1), out)

    def _fold(self, parts: Tensor, op: str) -> Tensor:
        total = parts[0]
        for index in range(1, parts.shape[0]):
            part = parts[index]
            if op in ("max", "min"):  # frameworks' own forms differ on NaN and on -0
                better = part > total if op == "max" else part < total
                total = self._xp.where(better | (part != part), part, total)
            else:
                total = total * part if op == "prod" else total + part
        return total

    def _reduce_integers(self, parts: Tensor, op: str, out: Tensor) -> None:
        """In int32 or int64, whose sums and products have the bits of the unsigned ones."""
        dtype = self.framework.spec(out).dtype
        stored = dtype if dtype.itemsize == 1 else WORDS[dtype.itemsize]
        wide = WORDS[max(dtype.itemsize, 4)]
        parts = self._cast(self._ops.view(parts, stored), wide)
        if stored != dtype and op in ("max", "min"):
            sign = self._number(-(1 << 8 * wide.itemsize - 1), wide)
            total = self._fold(parts ^ sign, op) ^ sign
        else:
            total = self._fold(parts, op)
        if stored != wide:  # a cast may saturate
            values = 1 << 8 * stored.itemsize
            lowest = self._int(0 if stored == UINT8 else -values // 2)
            total = ((total - lowest) & self._int(values - 1)) + lowest
        self._store(self._cast(total, stored), out)

    def _buckets(self, ids: Tensor, buckets: Buckets) -> Tensor:
        """The bucket of each slot, or of each pair of token and bucket; `number` if it has none."""
        ops, integer, number, (tokens, top_k) = self._ops, self._int, buckets.number, ids.shape
        ids = self._flat(ids) - integer(buckets.first)
        span = buckets.width * (1 if buckets.segment else number)
        if buckets.segment:
            bucket = ops.arange(tokens * top_k) // integer(buckets.segment)
        else:
            bucket = ids // integer(buckets.width)
        bucket = self._where((ids >= integer(0)) & (ids < integer(span)), bucket, number)
        if not buckets.by_token:
            return bucket
        every = ops.arange(number)
        hits = self._cast(self._reshape(bucket, (tokens, top_k, 1)) == every, INT32)
        return self._flat(self._where(self._ops.largest(hits, 1) > integer(0), every, number))

    def _argsort(self, keys: Tensor) -> Tensor:
        """Of experts or ranks, which float32 holds exactly."""
        return self._cast(self._ops.argsort(self._cast(keys, FLOAT32)), INT32)

    def _padded(self, rows: Tensor, fill: int) -> Tensor:
        """The rows' bits as a matrix, and a last row of bytes `fill`."""
        dtype, width = self.framework.spec(rows).dtype, math.prod(rows.shape[1:])
        word = WORDS.get(dtype.itemsize, dtype)  # complex128 moves as it is, and is filled with 0
        value = int.from_bytes(bytes([fill]) * word.itemsize, "little", signed=word != UINT8)
        last = self._ops.full([1, width], value, word)
        if not rows.shape[0]:
            return last
        words = self._ops.view(self._reshape(rows, (rows.shape[0], width)), word)
        return self._ops.concatenate([words, last], 0)

    def _or_last(self, index: Tensor, rows: Tensor) -> Tensor:
        """An index into `_padded(rows)`."""
        inside = (index >= self._int(0)) & (index < self._int(rows.shape[0]))
        return self._where(inside, index, rows.shape[0])
