"""The routes of one MoE dispatch: what every way of moving its rows provides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ..._contracts.backend import Call
from ..._contracts.errors import CommError
from ..._contracts.op import Tensors
from ..._contracts.spec import DType, Spec, Tensor
from ..._engine.node import summed
from .layouts import RowDims


class Sum(NamedTuple):
    """A kind of combine. Its terms are `y`, then float32 weights and a bias if it has them."""

    y: Spec
    weighted: bool
    #: That of `y`, or its widened one.
    bias: DType | None
    deterministic: bool


class Routes(ABC):
    __slots__ = ("call", "dims")

    #: The dispatch.
    call: Call
    dims: RowDims

    @property
    def tokens(self) -> int:
        return self.call.inputs[1].shape[0]

    @abstractmethod
    def spread(self, specs: tuple[Spec, ...], payloads: Tensors, zero_fill: bool) -> list[Tensor]:
        """`[T, ...]` to `[*dims, ...]`, as the dispatch moved its tokens."""

    @abstractmethod
    def combine(self, kind: Sum, terms: Tensors, out: Tensor | None) -> Tensor:
        """`[*dims, H]` to `[T, H]`, adding each token's rows. It writes to `out` if given one."""

    @abstractmethod
    def return_weights(self, weights: Tensor) -> Tensor:
        """Values shaped like the dispatched weights, back in their `[T, K]` slots."""

    @abstractmethod
    def sent_ids(self) -> Tensor:
        """This rank's `[T, K]` ids as int32, in the routes' own memory."""

    @abstractmethod
    def arrived_slots(self) -> Tensor | Sequence[int]:
        """int32 `[W, N, K]`, negative unless that slot came here. Or the tokens by source."""

    def combine_by_slot(self, kind: Sum, terms: Tensors, out: Tensor | None) -> Tensor | None:
        """`combine` of `y`, ids and weights `[T, K]`, or None if these routes have no such step."""
        return None

    def return_gradient(self, grad: Tensor, deterministic: bool) -> Tensor:
        """The reverse of `spread` for one payload's gradient."""
        framework = self.call.framework
        each = framework.spec(grad).shape[len(self.dims) :]

        def add(rows: Tensor) -> Tensor:
            return self.combine(Sum(framework.spec(rows), False, None, deterministic), [rows], None)

        total = summed(framework, add, framework.reshape(grad, (*self.dims, math.prod(each))))
        return framework.reshape(total, (self.tokens, *each))


def impossible(call: Call, what: str, ranks: Sequence[int] = ()) -> CommError:
    """For a count from another rank that must not size or index anything."""
    return CommError(f"moe_dispatch: rank {call.rank} was told of {what}", [*ranks])


def read_counts(call: Call, counts: Tensor) -> list[int]:
    call.kernels.synchronize()
    call._planner.monitor.check()  # a device that gave up has left garbage
    return list(counts.tolist())
