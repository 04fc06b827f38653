"""What tracing needs of a framework's compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .spec import Spec, Tensor

#: Takes tensors, and the shapes that the graph has worked out for this run.
GraphStep = Callable[[Sequence[Tensor], Sequence[Sequence[int]]], Sequence[Tensor]]


class Compiler(Protocol):
    """The means to put ops in a graph that is traced as `torch.compile` traces one."""

    #: Raised while tracing, it has the call made outside the graph.
    GraphBreak: type[Exception]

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

    def ordered(
        self,
        name: str,
        step: GraphStep,
        tensors: Sequence[Tensor],
        results: Sequence[Spec],
        shapes: Sequence[Sequence[int]] = (),
    ) -> list[Tensor]:
        """Puts `step` in the graph, to run exactly once and after every earlier one."""

    def write(self, target: Tensor, source: Tensor) -> None:
        """Puts a copy in the graph. It has no gradient."""

    def zeros(self, spec: Spec) -> Tensor:
        """Made by the graph."""

    def owned(self, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
        """The tensors as a step may return them: dense, and sharing memory with no other."""

    def when_freed(self, tensor: Tensor, callback: Callable[[], object]) -> None:
        """Has `callback` called when the tensor's memory is released."""
