"""The path that every collective op takes from its arguments to a runner."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from .._contracts.backend import PointerRunner
from .._contracts.errors import UnsupportedError
from .._contracts.op import Op, Tensors
from .._contracts.spec import Tensor
from .._groups.group import Group
from .._groups.resolving import resolve
from .._registry.frameworks import FRAMEWORK_BY_TYPE
from .._system.interrupts import reraise_interrupt
from .node import Node
from .outputs import admit_out
from .plan import Plan
from .tickets import TICKETED


class Intercepted(Exception):
    """Given as `group=`, the class stops a call, which raises it with the op and its arguments."""

    def __init__(self, op: Any, args: tuple[Any, ...], out: Any = None, state: Any = None) -> None:
        super().__init__(op, args)
        #: What `rehearse` takes. An op that makes several calls puts its first one here.
        self.first_call = op, args, out, state


def run(op: Op, group: Any, args: tuple[Any, ...], out: Any = None, state: Any = None) -> Any:
    """Makes one collective call. Small messages pay for every line here."""
    if type(group) is not Group:
        if group is Intercepted:
            raise Intercepted(op, args, out, state)
        group = resolve(group)
    # It takes the group's turn, and calls its first argument unless it knows the call already.
    return group._owner.fast_path.call(_check_and_run, op, group, args, out, state)


def rehearse(group: Group, op: Op, args: tuple[Any, ...], out: Any, state: Any) -> None:
    """Raises what the call's checks will raise. It needs no turn, so it leaves the plans alone."""
    tensors, values = op.bind(*args)
    _admit_to(Plan(op, group, tensors, values), False, tensors, out, state)


class _Admitted(NamedTuple):
    """A call that has passed its checks."""

    plan: Plan
    is_repeat: bool
    tensors: Tensors
    state: Any
    #: The number of the earlier call that this one refers to, or 0.
    subject: int
    #: The tensors in `out`, and whether the runner may write to them itself.
    targets: list[Tensor] | None
    direct: bool


def _check_and_run(op: Op, group: Group, args: tuple[Any, ...], out: Any, state: Any) -> Any:
    owner = group._owner
    call = owner.checked(op.name, _admit, op, group, args, out, state)
    plan = call.plan
    owner.enter(plan.fingerprint, plan.text, call.subject)
    flags, key = plan.framework.profiler_flag
    end_span = plan.framework.begin_span(f"unicomm.{op.name}") if flags[key] else None
    try:
        if plan.runner is None:
            try:
                plan.runner = owner.planner.whole_call_runner(plan.call)
            except UnsupportedError:
                owner.settle()  # every rank finds it so, before any has sent anything
                raise
        if call.is_repeat and owner.fast_path.lacks_entry and type(plan.runner) is PointerRunner:
            plan.add_fast_path(plan.runner, args, out)
        return _execute(call, out)
    finally:
        if end_span:
            end_span()


def _admit(op: Op, group: Group, args: tuple[Any, ...], out: Any, state: Any) -> _Admitted:
    tensors, values = op.bind(*args)
    plan = _known_plan(op, group, tensors, values)
    is_repeat = plan is not None
    if plan is None:
        plan = Plan(op, group, tensors, values)
        group._owner.plans.add((op, values, *map(plan.framework.key, tensors)), plan)
    return _admit_to(plan, is_repeat, tensors, out, state)


def _admit_to(plan: Plan, is_repeat: bool, tensors: Tensors, out: Any, state: Any) -> _Admitted:
    """The checks that can differ between calls with one plan."""
    subject = 0
    if state is not None:
        state, subject = _admit_state(plan, tensors, state)
    targets, direct = (None, False) if out is None else admit_out(plan, tensors, out, state)
    return _Admitted(plan, is_repeat, tensors, state, subject, targets, direct)


def _admit_state(plan: Plan, tensors: Tensors, state: Any) -> tuple[Any, int]:
    """The state as runners take it, and the call's subject."""
    if hasattr(state, "_ticket"):  # it comes from compiled code
        state = TICKETED[resolve(state._group), state._ticket.item()]
    if plan.on_cpu:  # a rehearsal may run beside a call, and an op's checks may share scratch
        return state, plan.group._owner.admit_alone(plan.op.admit, plan, tensors, state)
    return state, plan.op.admit(plan, tensors, state)


def _known_plan(
    op: Op, group: Group, tensors: Tensors, values: tuple[Hashable, ...]
) -> Plan | None:
    if (framework := FRAMEWORK_BY_TYPE.get(type(tensors[0]))) is None:
        return None
    try:
        plan: Plan | None = group._owner.plans.get((op, values, *map(framework.key, tensors)))
    except Exception as error:
        reraise_interrupt(error)
        problem = error
    else:
        return plan
    Plan(op, group, tensors, values)  # the op's own checks say better what is wrong
    raise problem


def _execute(call: _Admitted, out: Any) -> Any:
    plan, _, tensors, state, _, targets, direct = call
    op, framework = plan.op, plan.framework
    if targets is not None:
        results = plan.execute(tensors, state, targets if direct else None)
        for index, target in enumerate(targets):
            if not direct:
                framework.copy(target, results[index])
            framework.mark_written(target)
        return tuple(out) if type(out) is list else out
    if framework.needs_grad(tensors) and op.differentiable:
        return op.result(plan.call, framework.differentiate(Node(plan, state), tensors))
    return op.result(plan.call, plan.execute(tensors, state, None))
