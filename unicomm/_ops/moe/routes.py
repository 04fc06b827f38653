"""The routes of one MoE dispatch: what every way of moving its rows has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._contracts.backend import Call
from ..._contracts.errors import CommError
from ..._contracts.kernels import Buckets
from ..._contracts.spec import INT32, INT64, DType, Spec, Tensor

LAYOUTS = ("expert", "rank")
#: Slots are numbered in int32.
MAX_SLOTS = 2**31 - 1
#: The byte that fills an int32 with -1.
MINUS_ONE = 0xFF


class _Sorted(NamedTuple):
    """See `Kernels.sort_ids`."""

    counts: Tensor
    order: Tensor
    position: Tensor
    keys: Tensor


class Routes(ABC):
    #: How many rows the dispatch gives this rank.
    rows: int
    #: The slots that have arrived, sorted by local expert.
    _experts: _Sorted

    def __init__(self, call: Call, ids: Tensor) -> None:
        self.call, self._ids = call, ids
        self._framework, self._kernels = call.framework, call.kernels
        self._tokens, self._top_k = call.inputs[1].shape
        self._local = call.params["num_experts"] // call.size
        self._by_expert = call.params["layout"] == "expert"
        self._limit = call.params["max_tokens"]
        self._most_rows = call.size * (self._limit or 0) * (self._top_k if self._by_expert else 1)

    @abstractmethod
    def dispatch(self, x: Tensor, weights: Tensor) -> list[Tensor]:
        """The rows (two tensors if quantised), their local ids and weights, the experts' counts."""

    @abstractmethod
    def spread(self, tokens: Tensor) -> Tensor:
        """`[T, H]` to `[rows, H]`, as the dispatch moved its tokens."""

    @abstractmethod
    def combine(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        """`[rows, H]` to `[T, H]`, adding each token's rows by rising expert."""

    @abstractmethod
    def return_weights(self, weights: Tensor) -> Tensor:
        """Values shaped like the dispatched weights, back in their `[T, K]` slots."""

    def _impossible(self, what: str, ranks: Sequence[int] = ()) -> CommError:
        """For a count from another rank that must not size or index anything."""
        return CommError(f"moe_dispatch: rank {self.call.rank} was told of {what}", [*ranks])

    def _local_slots(self, values: Tensor) -> Tensor:
        """`[arrivals, K]` values, with 0 in the slots of other ranks."""
        shape = tuple(values.shape)
        kept = self._take_slots(values, self._experts.order, shape)
        return self._take_slots(kept, self._experts.position, shape)

    def _sort(self, ids: Tensor, buckets: Buckets, length: int, counts: Tensor = None) -> _Sorted:
        empty, (tokens, top_k) = self._framework.empty, ids.shape
        if counts is None:
            counts = empty(self._spec((buckets.number,), INT64))
        order = empty(self._spec((length,)))
        position = empty(self._spec((tokens, buckets.number if buckets.by_token else top_k)))
        keys = None if buckets.by_token else empty(self._spec((tokens, top_k)))
        self._kernels.sort_ids(ids, buckets, counts, order, position, keys)
        return _Sorted(counts, order, position, keys)

    def _take(
        self, rows: Tensor, index: Tensor, shape: Sequence[int], fill: int = 0, divisor: int = 1
    ) -> Tensor:
        out = self._kernels.empty(self._framework.spec(rows).like(shape))
        self._kernels.take_rows(rows, index, divisor, fill, out)
        return out

    def _take_slots(
        self, values: Tensor, index: Tensor, shape: Sequence[int], fill: int = 0
    ) -> Tensor:
        flat = self._framework.reshape(values, (values.shape[0] * values.shape[1],))
        return self._take(flat, index, shape, fill)

    def _spec(self, shape: tuple[int, ...], dtype: DType = INT32) -> Spec:
        return Spec(shape, dtype, self.call.device)


#: Takes the int32 ids, and a check of the group to run after reading anything from the device.
MakeRoutes = Callable[[Tensor, Callable[[], None]], Routes]
