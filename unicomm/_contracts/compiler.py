"""What a framework's compiler, tracers and dispatch modes need in order to see the ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from .spec import Spec, Tensor

T = TypeVar("T")

#: Takes tensors, and the shapes that the graph has worked out for this run.
GraphStep = Callable[[Sequence[Tensor], Sequence[Sequence[int]]], Sequence[Tensor]]


class Operators(Protocol):
    """The means to make a call as one operator of the framework, which its tools can see."""

    def is_tracing(self, tensors: Sequence[Tensor]) -> bool:
        """Whether an operator on these would go into a graph, or get no data."""

    def unwatched(self, call: Callable[[], T]) -> T:
        """As in `Framework`."""

    def stand_ins(self) -> AbstractContextManager[None]:
        """Within it, `Framework.spec` accepts what tracers pass in the place of tensors."""

    def ordered(
        self,
        name: str,
        step: GraphStep,
        tensors: Sequence[Tensor],
        results: Sequence[Spec] | None,
        shapes: Sequence[Sequence[int]] = (),
    ) -> list[Tensor]:
        """Makes `step` an operator. A graph runs it exactly once, and after every earlier one.

        Its results must be dense and new, and have no gradient. Their specs may be left out unless
        it is traced. It gets `shapes`, which may be symbolic here, as integers.
        """

    def write(self, target: Tensor, source: Tensor) -> None:
        """A copy that the tools see. It has no gradient."""

    def zeros(self, spec: Spec) -> Tensor:
        """Made by the graph."""

    def owned(self, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
        """The tensors as a step may return them: dense, and sharing memory with no other."""

    def when_freed(self, tensor: Tensor, callback: Callable[[], object]) -> None:
        """Has `callback` called when the tensor's memory is released."""


class Compiler(Protocol):
    """The means to put ops in a graph that is traced as `torch.compile` traces one."""

    #: Raised while tracing, it has the call made outside the graph.
    GraphBreak: type[Exception]
    operators: Operators

    def leave_eager(self, function: Callable[..., Any]) -> None:
        """Keeps the compiler out of the function, and out of all that it calls."""

    def constant(self, function: Callable[[Any], int]) -> Callable[[Any], int]:
        """The tracer really calls the function, and keeps its result."""

    def needs_id(self, group: Any) -> bool:
        """Whether a `constant` function can get this native group only by its `id`."""

    def in_graph(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The tracer does not look into the function, which runs on stand-ins for tensors."""

    def may_break(self) -> bool:
        """Whether the graph that is being traced may be broken."""
