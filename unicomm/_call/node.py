"""A call as an autograd engine sees it."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._contracts.backend import Call
from .._contracts.compiler import Operators
from .._contracts.errors import UnsupportedError
from .._contracts.framework import Framework
from .._contracts.op import Gradients, Op, Tensors
from .._contracts.spec import FLOAT32, FLOATS, Spec, Tensor
from .._system.interrupts import ignoring

if TYPE_CHECKING:
    from .plan import Plan


def record(plan: Plan, state: Any, inputs: Tensors, outputs: Tensors | None = None) -> Any:
    """Puts a call that has been entered into the framework's graph. Without outputs it runs it."""
    node = Node(plan, state, outputs)
    return plan.op.result(plan.call, plan.framework.differentiate(node, inputs))


class OutputRoles(NamedTuple):
    """By index: the outputs whose missing gradient becomes zeros, and those that have none."""

    zero_filled: dict[int, Spec]
    constant: list[int]

    @staticmethod
    def of(op: Op, call: Call, specs: Iterable[Spec]) -> OutputRoles:
        roles = OutputRoles({}, [])
        for index, spec in enumerate(specs):
            if op._takes_none(call, index):
                continue
            if op.has_gradient(call, index, spec):
                roles.zero_filled[index] = spec
            else:
                roles.constant.append(index)
        return roles


class Node:
    """A differentiable call, as `Op.backward` sees it.

    `call` is the forward `Call`, `group` its group, and `state` what `run` was given. `needs` says
    which inputs need a gradient. It outlives the forward pass, so it holds no input or output.
    """

    #: Whether autograd records the backward pass, for a second derivative.
    is_recorded = False
    needs: Sequence[bool] = ()
    _roles = OutputRoles({}, [])

    def __init__(self, plan: Plan, state: Any, made: Tensors | None) -> None:
        self._plan, self._op, self.state, self._made = plan, plan.op, state, made
        self.name, self.call, self.group = plan.op.name, plan.call, plan.group
        self._number = plan.group._owner.count_calls()

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        op, plan = self._op, self._plan
        outputs = self._made or plan.execute(inputs, self.state, None)
        self._made = None
        # The framework may raise from here on: torch's checkpoint ends a recomputation that way.
        self.group._owner.queue.turn.settle()
        if (roles := plan.output_roles) is None:
            specs = self.call.outputs or map(self.call.framework.spec, outputs)
            roles = OutputRoles.of(op, self.call, specs)
            plan.output_roles = roles if self.call.outputs else None
        self._roles = roles
        return outputs, op.saved(self.call, inputs, outputs)

    def constants(self, outputs: Tensors) -> list[Tensor]:
        return [*map(outputs.__getitem__, self._roles.constant)]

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
        """A tool may watch the backward pass, whether or not it has seen the forward one."""
        framework = self.call.framework
        tensors: Tensors = [*saved, *[grad for grad in grads if grad is not None]]
        operators = None
        with ignoring(UnsupportedError):  # the gradient's first call meets it again, and counts
            tensors, operators = framework.intercept(tensors)
        if operators is None:
            return self._backward(saved, grads, needs)
        if not framework.needs_grad(tensors):
            return self._as_operator(operators, tensors, len(saved), grads, needs)
        if operators.is_tracing(tensors):
            error = UnsupportedError(f"{self.name}: a second derivative cannot be traced")
            self.group._owner.queue.count_refusal(f"{self.name}.backward", error)
            raise error
        return self._backward(saved, grads, needs)  # one operator would have no second derivative

    def _as_operator(
        self,
        operators: Operators,
        tensors: Tensors,
        saved: int,
        grads: Gradients,
        needs: Sequence[bool],
    ) -> Gradients:
        """`tensors` are so many saved ones, and then the gradients that are not None."""
        wanted = [spec for spec, needed in zip(self.call.inputs, needs, strict=True) if needed]
        is_given = [grad is not None for grad in grads]

        def step(given: Tensors, shapes: object) -> Tensors:
            rest = iter(given[saved:])
            grads = [next(rest) if each else None for each in is_given]
            found = self._backward(given[:saved], grads, needs)
            return operators.owned(self._needed(found, needs), given)

        # Taking the turn runs started calls, which must not find themselves inside an operator.
        show = functools.partial(operators.ordered, f"{self.name}_backward", step, tensors, wanted)
        results = iter(self.group._owner.together(f"{self.name}.backward", show))
        return [next(results) if needed else None for needed in needs]

    def _needed(self, grads: Gradients, needs: Sequence[bool]) -> list[Tensor]:
        """An operator's results are tensors, so zeros stand for a gradient that is None."""
        return [
            self.call.framework.zeros(spec) if grad is None else grad
            for grad, spec, needed in zip(grads, self.call.inputs, needs, strict=True)
            if needed
        ]

    def _backward(self, saved: Tensors, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        whole = [*grads]
        for index in self._roles.constant:
            whole[index] = None
        # An output that this rank's loss ignores may count in another's: its zeros must travel.
        for index, spec in self._roles.zero_filled.items():
            if whole[index] is None:
                whole[index] = self.call.framework.zeros(spec)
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
