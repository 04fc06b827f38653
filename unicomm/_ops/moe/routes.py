"""The routes of one MoE dispatch: what every way of moving its rows provides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._call.node import summed
from ..._contracts.backend import Call
from ..._contracts.errors import CommError
from ..._contracts.op import Tensors
from ..._contracts.spec import DType, Spec, Tensor, widened
from .layouts import RowDims

if TYPE_CHECKING:
    from .loans import Loans


class Sum(NamedTuple):
    """A kind of combine. Its terms are `y`, then float32 weights a bias and keys if it has any."""

    y: Spec
    weighted: bool
    #: That of `y`, or its widened one.
    bias: DType | None
    deterministic: bool
    #: The experts' rank first adds a token's rows, and rounds them to the type of `y`.
    presum: bool = False
    #: A token's rows are added by rising int32 `[T, K]` keys, and not by the ids that were sent.
    keyed: bool = False

    def after(self, dispatch: Call) -> Sum:
        """With the order of summation that the dispatch's options call for."""
        params = dispatch.params
        if params["presum"] and not self.deterministic and params["layout"] != "rank":
            return self._replace(presum=True)
        return self._replace(keyed=True) if params["spare_experts"] else self


class Routes(ABC):
    #: The dispatch.
    call: Call
    dims: RowDims
    #: Those of a dispatch with spare experts. The routes then know a spare as one more expert.
    loans: Loans | None = None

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

    def total(self, kind: Sum, terms: Tensors, out: Tensor | None) -> Tensor:
        """`combine`, in the order that the dispatch has asked for."""
        kind = kind.after(self.call)
        keys = [self.loans.ids] if self.loans and kind.keyed else []
        return self.combine(kind, [*terms, *keys], out)

    def spread_weighted(
        self, grad: Tensor, y: Tensor, weights: Tensor, for_weights: bool
    ) -> list[Tensor]:
        """The gradients of a weighted combine's `y` and, if asked for, of its weights.

        Ranks may differ in `for_weights`, and a peer may call `spread` of `grad` in its place.
        """
        framework = self.call.framework
        spec = framework.spec(grad)
        (rows,) = self.spread((spec,), [grad], True)
        weights = framework.cast(weights, widened(spec.dtype))
        grad_weights = framework.empty(framework.spec(weights)) if for_weights else None
        self.call.kernels.weigh_backward(rows, y, weights, grad_weights)
        return [rows, grad_weights][: 1 + for_weights]

    def return_gradient(self, grad: Tensor, deterministic: bool) -> Tensor:
        """The reverse of `spread` for one payload's gradient."""
        framework = self.call.framework
        each = framework.spec(grad).shape[len(self.dims) :]

        def add(rows: Tensor) -> Tensor:
            return self.total(Sum(framework.spec(rows), False, None, deterministic), [rows], None)

        total = summed(framework, add, framework.reshape(grad, (*self.dims, math.prod(each))))
        return framework.reshape(total, (self.tokens, *each))


def impossible(call: Call, what: str, ranks: Sequence[int] = ()) -> CommError:
    """For a count from another rank that must not size or index anything."""
    return CommError(f"moe_dispatch: rank {call.rank} was told of {what}", [*ranks])


def read_counts(call: Call, counts: Tensor) -> list[Any]:
    call.kernels.synchronize()
    call._planner.monitor.check()  # a device that gave up has left garbage
    return list(counts.tolist())
