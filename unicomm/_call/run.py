"""The path that every collective op takes from its arguments to a runner."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .._contracts.backend import PointerRunner
from .._contracts.compiler import Operators
from .._contracts.errors import UnsupportedError
from .._contracts.op import Op, Tensors
from .._contracts.spec import Tensor
from .._groups.group import Group
from .._groups.resolving import resolve
from .._registry.frameworks import FRAMEWORK_BY_TYPE
from .._system.interrupts import reraise_interrupt
from . import watching
from .outputs import admit_out, listed
from .plan import Plan
from .tickets import TICKETED

T = TypeVar("T")


class Intercepted(Exception):
    """Given as `group=`, the class stops a call, which raises it with the op and its arguments."""

    def __init__(self, op: Any, args: tuple[Any, ...], out: Any = None, state: Any = None) -> None:
        super().__init__(op, args)
        #: What `rehearse` takes. An op that makes several calls puts its first one here.
        self.first_call = op, args, out, state


def run(op: Op, group: Any, args: tuple[Any, ...], out: Any = None, state: Any = None) -> Any:
    """Makes one collective call of an op, and returns what `op.result` makes of its outputs.

    `group` and `out` are the user's, `args` go to `op.bind`, and `state` to `op.admit`. Let its
    exceptions pass: `unicomm.explain` and `unicomm.start` may call an op's function an extra time,
    and `run` ends that call with one.
    """
    # Small messages pay for every line here.
    if type(group) is not Group:
        if group is Intercepted:
            raise Intercepted(op, args, out, state)
        group = resolve(group)
    # It takes the group's turn, and calls its first argument unless it knows the call already.
    return group._owner.fast_path.call(_check_and_run, op, group, args, out, state)


def rehearse(group: Group, op: Op, args: tuple[Any, ...], out: Any, state: Any) -> None:
    """Raises what the call's checks will raise. It needs no turn, so it leaves the plans alone."""
    tensors, values, out, _ = _bind(op, args, out)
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


class _Watched(NamedTuple):
    """A call that a tool of the framework is watching. It has not been checked."""

    operators: Operators
    tensors: Tensors
    values: tuple[Hashable, ...]
    out: Any


def _check_and_run(op: Op, group: Group, args: tuple[Any, ...], out: Any, state: Any) -> Any:
    owner = group._owner
    call = owner.checked(op.name, _bind_and_admit, op, group, args, out, state)
    if isinstance(call, _Watched):
        return _run_watched(op, group, call, out, state)
    plan = call.plan
    if op._repeats_any_runner:
        _offer_to_fast_path(call, args, out)
    elif call.is_repeat and owner.fast_path.lacks_entry and type(plan.runner) is PointerRunner:
        plan.add_fast_path(plan.runner, args, out)
    return _enter_and_run(call, _execute, out)


def _offer_to_fast_path(call: _Admitted, args: tuple[Any, ...], out: Any) -> None:
    plan, fast_path = call.plan, call.plan.group._owner.fast_path
    if not call.is_repeat:
        for tensor in call.tensors:  # a weight often has a type of its own
            fast_path.add_type_of(tensor)
    # After a cast, the plan is not that of the arguments.
    elif fast_path.lacks_entry and plan.runner and all(map(operator.is_, call.tensors, args)):
        plan.add_fast_path(plan.runner, args, out)


def _enter_and_run(call: _Admitted, execute: Callable[[_Admitted, Any], T], out: Any) -> T:
    plan = call.plan
    owner = plan.group._owner
    owner.enter(plan.fingerprint, plan.text, call.subject)
    flags, key = plan.framework.profiler_flag
    end_span = plan.framework.begin_span(f"unicomm.{plan.op.name}") if flags[key] else None
    try:
        if plan.runner is None:
            try:
                plan.runner = owner.planner.whole_call_runner(plan.call)
            except UnsupportedError:
                owner.settle()  # every rank finds it so, before any has sent anything
                raise
            if getattr(plan.runner, "allocates_outputs", False):
                plan.allocators = ()
        return execute(call, out)
    finally:
        if end_span:
            end_span()


def _run_watched(op: Op, group: Group, watched: _Watched, out: Any, state: Any) -> Any:
    """The tool decides whether the call runs. If so, that is a call of its own within this one."""
    owner, (operators, tensors, values, ready_out) = group._owner, watched
    if operators.is_tracing(tensors):
        owner.settle()
        return watching.trace(operators, op, group, tensors, values, out, state)
    admit = partial(_admit, op, group, tensors, values, ready_out, state)
    call = owner.checked(op.name, operators.unwatched, admit)
    owner.settle()

    def check_and_run(given: Tensors) -> Tensors:  # the tool may have changed the tensors
        again = owner.checked(op.name, _admit, op, group, given, values, None, call.state)
        return _enter_and_run(again, _outputs, None)

    execute = partial(owner.call, op.name, check_and_run)
    if not op._is_operator:
        return op.result(call.plan.call, operators.unwatched(partial(execute, tensors)))
    fills = None if call.subject else call.state
    calls = owner.monitor.calls
    try:
        outputs = watching.as_operator(operators, call.plan, tensors, fills, execute)
    except Exception as error:
        reraise_interrupt(error)
        if owner.monitor.calls == calls:  # the tool has refused it
            owner.refuse(op.name, error)
        raise
    if call.targets is not None:
        for target, output in zip(listed(out), outputs, strict=True):
            operators.write(target, output)
        return tuple(out) if type(out) is list else out
    return _execute(call._replace(plan=call.plan.with_outputs(outputs)), None)


def _bind(
    op: Op, args: tuple[Any, ...], out: Any
) -> tuple[Tensors, tuple[Hashable, ...], Any, Operators | None]:
    """The call's tensors, values and `out`, and the means to show it if a tool is watching."""
    tensors, values = op.bind(*args)
    if out is None:
        tensors, operators = watching.intercept(tensors)
        return tensors, values, None, operators
    count = len(tensors)
    operands, operators = watching.intercept((*tensors, *listed(out)))
    return operands[:count], values, operands[count:], operators


def _bind_and_admit(
    op: Op, group: Group, args: tuple[Any, ...], out: Any, state: Any
) -> _Admitted | _Watched:
    tensors, values, out, operators = _bind(op, args, out)
    if operators:
        return _Watched(operators, tensors, values, out)
    return _admit(op, group, tensors, values, out, state)


def _admit(
    op: Op, group: Group, tensors: Tensors, values: tuple[Hashable, ...], out: Any, state: Any
) -> _Admitted:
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


def _outputs(call: _Admitted, out: None) -> Tensors:
    return call.plan.execute(call.tensors, call.state, None)


def _execute(call: _Admitted, out: Any) -> Any:
    plan, _, tensors, state, _, targets, direct = call
    op, framework = plan.op, plan.framework
    if targets is not None:
        results = plan.execute(tensors, state, targets if direct else None)
        for index, given in enumerate(listed(out)):
            if not direct:
                framework.copy(targets[index], results[index])
            framework.mark_written(given)
        return tuple(out) if type(out) is list else out
    if framework.needs_grad(tensors) and op.differentiable:
        node = watching.WatchedNode(plan, state)
        return op.result(plan.call, framework.differentiate(node, tensors))
    return op.result(plan.call, plan.execute(tensors, state, None))
