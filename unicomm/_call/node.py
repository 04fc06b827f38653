"""A call as an autograd engine sees it."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from .._contracts.framework import Framework
from .._contracts.op import Gradients, Tensors
from .._contracts.spec import FLOAT32, FLOATS, Spec, Tensor
from .plan import Plan


class Node:
    """A differentiable call, as `Op.backward` sees it.

    `call` is the forward `Call`, `group` its group, and `state` what `run` was given. `needs` says
    which inputs need a gradient. It outlives the forward pass, so it holds no input or output.
    """

    #: Whether autograd records the backward pass, for a second derivative.
    is_recorded = False

    def __init__(self, plan: Plan, state: Any) -> None:
        self._plan, self._op, self.state = plan, plan.op, state
        self.name, self.call, self.group = plan.op.name, plan.call, plan.group
        self._number = plan.group._owner.monitor.calls
        self.needs: Sequence[bool] = ()
        #: Whether this rank has done its part of the forward call.
        self.ran = False
        #: The spec of each output that has a gradient, else None.
        self._outputs: list[Spec | None] = []

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        op = self._op
        outputs = self._plan.execute(inputs, self.state, None)
        self.ran = True
        # The framework may raise from here on: torch's checkpoint ends a recomputation that way.
        self.group._owner.settle()
        self._outputs = [
            spec if op.has_gradient(self.call, index, spec) else None
            for index, spec in enumerate(
                self.call.outputs or map(self.call.framework.spec, outputs)
            )
        ]
        return outputs, op.saved(self.call, inputs, outputs)

    def constants(self, outputs: Tensors) -> list[Tensor]:
        return [
            output
            for index, (output, spec) in enumerate(zip(outputs, self._outputs, strict=True))
            if spec is None and not self._op._is_saved_only(self.call, index)
        ]

    def recorded_with(self, recording: Callable[[Framework], Any]) -> Node | None:
        """The node for a backward pass that autograd records, if the op allows one.

        `recording(framework)` stands in for the framework there.
        """
        if not self._op.twice_differentiable:
            return None
        node = copy.copy(self)
        node.call = dataclasses.replace(self.call, framework=recording(self.call.framework))
        node.is_recorded = True
        return node

    def backward(self, saved: Tensors, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        framework = self.call.framework
        # An output that this rank's loss ignores may count in another's: its zeros must travel.
        whole = [*grads]
        for index, spec in enumerate(self._outputs):
            if spec is None and not self._op._is_saved_only(self.call, index):
                whole[index] = None
            elif spec is not None and whole[index] is None:
                whole[index] = framework.zeros(spec)
        return self._propagate(saved, whole, needs)

    def _propagate(self, saved: Tensors, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        framework = self.call.framework
        self.needs = needs
        flags, key = framework.profiler_flag
        name = f"{self.name}.backward"
        end_span = framework.begin_span(f"unicomm.{name}") if flags[key] else None
        try:
            calls = functools.partial(self._op.backward, self, saved, grads)
            results = self.group._owner.together(name, calls, origin=self._number)
        finally:
            if end_span:
                end_span()
        return [
            framework.cast(result, spec.dtype) if needed and result is not None else None
            for result, spec, needed in zip(results, self.call.inputs, needs, strict=True)
        ]


def summed(framework: Framework, add: Callable[[Tensor], Tensor], grad: Tensor) -> Tensor:
    """`add(grad)`, also for the dtypes that can travel and have gradients, but not be reduced."""
    dtype, xp = framework.spec(grad).dtype, framework.namespace
    if dtype.name.startswith("complex"):
        return xp.complex(*(add(framework.dense(part(grad))) for part in (xp.real, xp.imag)))
    return add(grad if dtype in FLOATS else framework.cast(grad, FLOAT32))
