"""A call as a value. Direct, started, explained and traced calls all check it the same way."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from .._contracts.compiler import Operators
from .._contracts.framework import Framework
from .._contracts.op import Op, Tensors
from .._contracts.spec import Tensor
from .._groups.group import Group
from .._planning.plan_cache import PlanCache
from .._registry.frameworks import FRAMEWORK_BY_TYPE, framework_of
from .._system.interrupts import reraise_interrupt
from .outputs import admit_out, listed
from .plan import Plan
from .tickets import redeem

#: Given as `group=`, it asks an op's function for its request.
ASKING: Any = object()


class Asked(Exception):
    """Stops that function in `run`, as a plugin's may go on to use the result."""


class Request:
    """What an op's function passes to `run`, and then what the checks have found."""

    # From `bind`. `operators` is set if a tool of the framework is watching the call.
    tensors: Tensors
    values: tuple[Hashable, ...]
    operators: Operators | None = None
    #: The tensors in `out`.
    targets: list[Tensor] | None = None

    # From `admit`.
    plan: Plan
    #: The number of the earlier call that this one refers to, or 0.
    subject = 0
    #: Whether the runner may write to the targets itself.
    is_direct = False

    def __init__(self, op: Op, group: Group, args: tuple[Any, ...], out: Any, state: Any) -> None:
        self.op, self.group, self.args, self.out, self.state = op, group, args, out, state

    @staticmethod
    def of(call: Callable[..., object], group: Group) -> Request | None:
        """The first that `call(group=group)` would make, without making it.

        None if it makes none. It raises what the function raises before that.
        """
        try:
            call(group=ASKING)
        except Asked as asked:
            op, args, out, state = asked.args
            return Request(op, group, args, out, state)
        return None

    def check(self) -> None:
        """Raises for a bad argument. It needs no turn. A watched call is only bound."""
        self.bind()
        if not self.operators:
            self.admit()

    def bind(self) -> None:
        tensors, self.values = self.op.bind(*self.args)
        if part := getattr(tensors[0], "_unicomm_part", None):  # of a parallel layer's parameter
            part.check_op(self.op.name, tensors[0], self.group)
        operands = tensors if self.out is None else (*tensors, *listed(self.out))
        if framework := FRAMEWORK_BY_TYPE.get(type(tensors[0])) or framework_of(tensors[0]):
            operands, self.operators = framework.intercept(operands)
        if self.out is None:
            self.tensors = operands
        else:
            self.tensors, self.targets = operands[: len(tensors)], [*operands[len(tensors) :]]

    def admit(self) -> None:
        """Finds the plan, and makes the checks that can differ between calls with one plan."""
        plan = self.plan = self._find_plan()
        if self.state is not None:
            if hasattr(self.state, "_ticket"):
                self.state = redeem(self.state)
            if plan.on_cpu:  # `start` checks beside a call, and an op's checks may share scratch
                admit_alone = self.group._owner.queue.admit_alone
                self.subject = admit_alone(self.op.admit, plan, self.tensors, self.state)
            else:
                self.subject = self.op.admit(plan, self.tensors, self.state)
        if self.targets is not None:
            self.is_direct = admit_out(plan, self.tensors, self.targets, self.state)

    def given_out(self) -> Any:
        """What a call with `out` returns."""
        return tuple(self.out) if type(self.out) is list else self.out

    def _find_plan(self) -> Plan:
        op, tensors, values, plans = self.op, self.tensors, self.values, self.group._owner.plans
        if (framework := FRAMEWORK_BY_TYPE.get(type(tensors[0]))) is None:
            return Plan(op, self.group, tensors, values)
        try:
            key = op, values, *map(framework.key, tensors)
            plan: Plan | None = plans.get(key)
        except Exception as error:
            reraise_interrupt(error)
            problem = error
        else:
            return plan or self._new_plan(framework, plans, key)
        Plan(op, self.group, tensors, values)  # the op's own checks say better what is wrong
        raise problem

    def _new_plan(self, framework: Framework, plans: PlanCache, key: tuple[Any, ...]) -> Any:
        """A training step has new row counts, which must not cost it the whole planning."""
        op, tensors, values = self.op, self.tensors, self.values
        if (family := op._family(*values)) is None:
            return plans.add(key, Plan(op, self.group, tensors, values))
        try:
            rows, rest = zip(*map(framework._split_rows, tensors, key[2:]), strict=True)
        except (TypeError, AttributeError) as error:
            reraise_interrupt(error)
            rows = rest = ()
        model: Plan | None = plans.get(family := (family, op, rest))
        if model and model.runner and (plan := model.resized(rows, values)):
            return plans.add(key, plan, is_cheap=plan.runner is not None)
        return plans.add(key, plans.add(family, Plan(op, self.group, tensors, values)))
