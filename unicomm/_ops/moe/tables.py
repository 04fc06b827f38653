"""Tables of row numbers, built from the local kernels with no wait for the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..._contracts.backend import Call
from ..._contracts.kernels import Buckets
from ..._contracts.spec import INT32, INT64, DType, Spec, Tensor

#: The byte that fills an int32 with -1.
MINUS_ONE = 0xFF


class Sorted(NamedTuple):
    """See `Kernels.sort_ids`."""

    counts: Tensor
    order: Tensor
    position: Tensor
    keys: Tensor


class Tables:
    def __init__(self, call: Call) -> None:
        self._framework, self._kernels, self._device = call.framework, call.kernels, call.device

    def empty(self, shape: tuple[int, ...], dtype: DType = INT32) -> Tensor:
        return self._framework.empty(Spec(shape, dtype, self._device))

    def sort(self, ids: Tensor, buckets: Buckets, length: int, counts: Tensor = None) -> Sorted:
        tokens, top_k = ids.shape
        if counts is None:
            counts = self.empty((buckets.number,), INT64)
        order = self.empty((length,))
        position = self.empty((tokens, buckets.number if buckets.by_token else top_k))
        keys = None if buckets.by_token else self.empty((tokens, top_k))
        self._kernels.sort_ids(ids, buckets, counts, order, position, keys)
        return Sorted(counts, order, position, keys)

    def aligned(self, slots: Sorted, align: int, length: int) -> Sorted:
        """The same sort, with each bucket starting at a multiple of `align`.

        A bucket is topped up with fillers, which a stable sort puts after its own slots.
        """
        framework, xp, shape = self._framework, self._framework.namespace, tuple(slots.keys.shape)
        real, buckets = shape[0] * shape[1], slots.counts.shape[0]
        if not (real and length):
            return self.sort(slots.keys, Buckets(0, 1, buckets), length)
        keys = self.empty((real + buckets * (align - 1), 1))
        framework.copy(keys[:real], framework.reshape(slots.keys, (real, 1)))
        framework.copy(keys[real:], self._fillers(slots.counts, align))
        _, order, position, _ = self.sort(keys, Buckets(0, 1, buckets), length)
        order = xp.where(order < xp.full_like(order, real), order, xp.full_like(order, -1))
        return Sorted(slots.counts, order, framework.reshape(position[:real], shape), slots.keys)

    def take(
        self, rows: Tensor, index: Tensor, shape: Sequence[int], fill: int = 0, divisor: int = 1
    ) -> Tensor:
        out = self._kernels.empty(self._framework.spec(rows).like(shape))
        self._kernels.take_rows(rows, index, divisor, fill, out)
        return out

    def take_slots(
        self, values: Tensor, index: Tensor, shape: Sequence[int], fill: int = 0
    ) -> Tensor:
        flat = self._framework.reshape(values, (values.shape[0] * values.shape[1],))
        return self.take(flat, index, shape, fill)

    def _fillers(self, counts: Tensor, align: int) -> Tensor:
        """`align - 1` keys for each bucket: its own for each slot that it lacks, and then -1."""
        framework, xp, buckets = self._framework, self._framework.namespace, counts.shape[0]
        numbers = self.numbers(buckets * (align - 1))
        each = xp.full_like(numbers, align - 1)  # Paddle would take a plain number through a float
        bucket, multiple = numbers // each, xp.full_like(counts, align)
        lacking = (multiple - counts % multiple) % multiple
        wanted = self.take(framework.cast(lacking, INT32), bucket, tuple(bucket.shape))
        keys = xp.where(numbers - bucket * each < wanted, bucket, xp.full_like(bucket, -1))
        return framework.reshape(keys, (keys.shape[0], 1))

    def numbers(self, length: int) -> Tensor:
        """0, 1, 2, ... made on the device, as a graph cannot copy from the host."""
        zeros = self._framework.zeros(Spec((length, 1), INT32, self._device))
        return self.sort(zeros, Buckets(0, 1, 1), length).order
