"""The local steps of the ops: computation on one device, with no communication."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .framework import Framework
from .spec import Device, DType, Spec, Tensor

#: The elements that share a scale in MXFP8.
MXFP8_BLOCK = 32
#: The elements that share a scale in FP8.
FP8_BLOCK = 128
#: Those of a gated MLP. The native kernels number them in this order.
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
#: In a cross-entropy's `columns`.
ELSEWHERE, IGNORED = -1, -2


class Buckets(NamedTuple):
    """How `Kernels.sort_ids` groups the slots of an id table.

    A slot with id `i` belongs to bucket `(i - first) // width`, if that is below `number`.
    """

    first: int
    width: int
    number: int
    #: If set, bucket b starts at `b * capacity` instead of right after bucket b - 1.
    capacity: int = 0
    #: If set, ids in `[first, first + width)` are kept and slot s goes to bucket `s // segment`.
    segment: int = 0
    #: Sorts tokens instead of slots. A token enters each bucket that one of its slots is in.
    by_token: bool = False


class Cell(NamedTuple):
    """An integer that a kernel can write at `address` and the host can read without waiting."""

    host: ctypes.c_int64
    address: int


class Kernels(ABC):
    """Kernels for one device. All tensors are dense, and work goes on the current stream."""

    #: Set by unicomm once these are loaded. It gives the kernels in the framework's own operations,
    #: which stand in for the methods that were added after a plugin was written.
    _in_framework_ops: Callable[[], Kernels]

    def __init__(self, framework: Framework, device: Device) -> None:
        self.framework = framework
        self.device = device

    def with_threads(self, threads: int | None) -> Kernels:
        """These kernels for a group with that `configure(threads=)`: the same object each time."""
        return self

    def preload(self, dtype: DType, with_spares: bool) -> None:  # noqa: B027
        """Loads the steps of `moe_mlp`. A later load could wait for a kernel that waits for it."""

    def empty(self, spec: Spec) -> Tensor:
        """A new tensor that is about to be filled whole."""
        return self.framework.empty(spec)

    def pointers(self, *tensors: Tensor | None) -> list[int]:
        """The tensors' addresses, with 0 for None."""
        return [0 if tensor is None else self.framework.pointer(tensor) for tensor in tensors]

    @abstractmethod
    def cell(self) -> Cell:
        """A new cell that holds 0."""

    def clear(self, cell: Cell) -> None:
        """Puts 0 back in a cell that no queued work writes."""
        cell.host.value = 0

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the current stream."""

    @abstractmethod
    def reduce(self, parts: Tensor, op: str, out: Tensor) -> None:
        """Reduces `parts[0]`, `parts[1]`, ... in that order, rounding once. `out` may be one."""

    @abstractmethod
    def narrow_ids(self, ids: Tensor, experts: int, out: Tensor, stray: Cell) -> None:
        """Copies ids to int32. One outside `[-1, experts)` becomes -1 and is left in `stray`."""

    @abstractmethod
    def sort_ids(
        self,
        ids: Tensor,
        buckets: Buckets,
        counts: Tensor,
        order: Tensor,
        position: Tensor,
        keys: Tensor | None,
    ) -> None:
        """A stable sort of the int32 `[T, K]` ids into buckets.

        `counts` (int64) gets each bucket's size. `order` gets the flat slot, or the token, at each
        sorted place. `position` is its inverse: `[T, K]`, or `[T, buckets]` by token. `keys` gets
        each slot's bucket. The last three are int32 and hold -1 where they have no entry.
        Off the CPU, an item whose place lies beyond `order` must get none.
        """

    @abstractmethod
    def take_rows(self, rows: Tensor, index: Tensor, divisor: int, fill: int, out: Tensor) -> None:
        """Row i of `out` is row `index[i] // divisor`, or bytes `fill` if the index is negative."""

    @abstractmethod
    def sum_rows(
        self, rows: Tensor, index: Tensor, keys: Tensor | None, weights: Tensor | None, out: Tensor
    ) -> None:
        """`out[t]` sums `rows[i] * weights[i]` over the i >= 0 in `index[t]`, by rising key."""

    @abstractmethod
    def quantize(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        """MXFP8 along the last dimension."""

    @abstractmethod
    def dequantize(
        self, data: Tensor, scales: Tensor, parts: int, divisor: int, out: Tensor
    ) -> None:
        """The float32 sum of `parts` stacked MXFP8 tensors of `out`'s shape, over `divisor`.

        What is above the largest value of `out`'s dtype by at most an eighth becomes that value.
        """

    def quantize_fp8(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        """FP8 along the last dimension, with the bits that docs/formats.md gives.

        `round_up` makes the scales powers of two. By default it uses the framework's operations.
        """
        self._in_framework_ops().quantize_fp8(x, round_up, data, scales)

    def quantize_fp8_summand(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        """The same for a reduction: a block's largest counts as at least 448 / 2**126, not 1e-4."""
        self._in_framework_ops().quantize_fp8_summand(x, round_up, data, scales)

    def dequantize_fp8(
        self, data: Tensor, scales: Tensor, parts: int, divisor: int, out: Tensor
    ) -> None:
        """`dequantize` for FP8. By default it uses the framework's operations."""
        self._in_framework_ops().dequantize_fp8(data, scales, parts, divisor, out)

    @abstractmethod
    def add_rmsnorm(
        self, total: Tensor, residual: Tensor, weight: Tensor, eps: float, normed: Tensor, h: Tensor
    ) -> None:
        """`total` has the widened type of `h`; `residual` and `weight` have either of the two."""

    def rmsnorm_backward(
        self,
        h: Tensor,
        grad_normed: Tensor,
        grad_h: Tensor | None,
        weight: Tensor,
        weight_offset: float,
        eps: float,
    ) -> tuple[Tensor, Tensor] | None:
        """The whole gradient of a non-empty `h`, and that of `weight`, of its or the widened type.

        A `grad_h` of None is zeros. If this gives None, the op uses the framework's operations.
        """
        return None

    @abstractmethod
    def merge_attention(self, partial: Tensor, stats: Tensor, out: Tensor) -> None:
        """Merges `[..., shards, D]` outputs by their float32 `[..., shards, 2]` statistics."""

    # The steps from here on use the framework's operations by default.

    def weigh_backward(
        self, grad: Tensor, y: Tensor, weights: Tensor, grad_weights: Tensor | None
    ) -> None:
        """Turns the gradient of `y * weights` into that of `y`, in place, and gives the weights'.

        Those are `[..., 1]`, in the widened type. A gradient of 0 gives 0, whatever its factor.
        """
        self._in_framework_ops().weigh_backward(grad, y, weights, grad_weights)

    def activate(
        self, activation: str, hidden: Tensor, weights: Tensor, used: Tensor, out: Tensor
    ) -> None:
        """`out` is `act(hidden[:, :I]) * hidden[:, I:] * weights`, which are float32 `[rows, 1]`.

        `used` is an int32 `[1]`. The rows from there on may hold anything, and be left so.
        """
        self._in_framework_ops().activate(activation, hidden, weights, used, out)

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
        """The gradients of `activate`, from that of its result. `grad` then gets that result."""
        self._in_framework_ops().activate_backward(
            activation, hidden, weights, used, grad, grad_hidden, grad_weights
        )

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
        """A rank's part of a cross-entropy over T rows. `widths` holds each rank's row length.

        `terms` is `[1, 3, T]`: each row's peak, which is its largest value though never -inf, its
        sum of `exp(logits - peak)`, and the target's logit or 0. `columns` gets the target's column
        as int32: -1 if another rank has it, and -2 if it is ignored. If no rank has it, the
        device's own check must fail. Floats other than the logits have the widened type.
        """
        self._in_framework_ops().softmax_terms(
            logits, target, widths, rank, ignore_index, terms, columns
        )

    def merge_softmax_terms(
        self, terms: Tensor, columns: Tensor, loss: Tensor, peaks: Tensor, totals: Tensor
    ) -> None:
        """From all ranks' terms, the whole rows' peaks, sums and loss. An ignored row's is 0."""
        self._in_framework_ops().merge_softmax_terms(terms, columns, loss, peaks, totals)

    def cross_entropy_backward(
        self,
        logits: Tensor,
        peaks: Tensor,
        totals: Tensor,
        columns: Tensor,
        grad: Tensor,
        out: Tensor,
    ) -> None:
        """The logits' gradient from that of the loss. An ignored row's is 0, whatever it holds."""
        self._in_framework_ops().cross_entropy_backward(logits, peaks, totals, columns, grad, out)

    def grouped_gemm(self, b: Spec) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """By default, `Framework.grouped_gemm`."""
        return self.framework.grouped_gemm(b)

    def running_totals(self, counts: Tensor) -> Tensor:
        """The int32 ends of groups with these int64 sizes."""
        xp = self.framework.namespace
        return xp.cumsum(counts, 0, dtype=xp.int32)

    def zero_idle(self, ends: Tensor, out: Tensor) -> None:
        """Zeroes `out[g]` for each group of a grouped GEMM that has no rows."""
        self._in_framework_ops().zero_idle(ends, out)

    def copy_span(
        self, whole: Tensor, first: Tensor, end: Tensor, part: Tensor, to_part: bool
    ) -> None:
        """Copies float rows between `whole[first:end]` and the start of `part`, by int32 `[1]`s."""
        self._in_framework_ops().copy_span(whole, first, end, part, to_part)

    def add_rows(self, rows: Tensor, index: Tensor, out: Tensor) -> None:
        """Adds each `rows[i]` in turn to `out[index[i]]`, and rounds. A negative int32 skips it."""
        self._in_framework_ops().add_rows(rows, index, out)

    def plan_loans(self, counts: Tensor, rank: int, slack: int, loans: Tensor) -> None:
        """Evens the ranks' rows, given the int64 `[W, E]` slots that each has for each expert.

        `loans` is int64 `[3, W, S]`. For each spare it gets the expert or -1, the rows, and where
        those begin among this rank's slots as `sort_ids` orders them, which may be outside them.
        All ranks must make the same plan. Idle spares come last, and have zeros for the rest.
        A rank that is within `slack` percent of the mean lends nothing.
        """
        self._in_framework_ops().plan_loans(counts, rank, slack, loans)

    def assign_slots(
        self, ids: Tensor, position: Tensor, loans: Tensor, local: int, servers: Tensor
    ) -> None:
        """Renumbers int32 ids, at `position` in their sort, for `local + S` experts a rank."""
        self._in_framework_ops().assign_slots(ids, position, loans, local, servers)


@dataclass(frozen=True)
class KernelsLoader:
    """Offers kernels for a device type without importing them."""

    device_type: str
    load: Callable[[Framework, Device], Kernels]
