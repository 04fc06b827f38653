"""The path that every call takes from its arguments to a runner."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from .._contracts.backend import PointerRunner
from .._contracts.errors import UnsupportedError
from .._contracts.op import Op
from .._groups.group import Group
from .._groups.join import resolve
from .._registry.plugins import FRAMEWORK_BY_TYPE
from .node import Node
from .outputs import admit_out
from .plan import Plan
from .tickets import TICKETED

_MAX_PLANS = 4096


class Intercepted(Exception):
    """Given as `group=`, the class stops a call, which raises it with the op and its arguments."""


def run(op: Op, group: Any, args: tuple[Any, ...], out: Any = None, state: Any = None) -> Any:
    """Makes one collective call. Small messages pay for every line here."""
    if type(group) is not Group:
        if group is Intercepted:
            raise Intercepted(op, args)
        group = resolve(group)
    try:
        result = group._fast_path.call(op, args, out)
    except BaseException as error:
        group._monitor.abandon(op.name, error)
        raise
    return _check_and_run(op, group, args, out, state) if result is None else result


def _check_and_run(op: Op, group: Group, args: tuple[Any, ...], out: Any, state: Any) -> Any:
    with group._lock:
        try:
            tensors, values = op.bind(*args)
            try:
                framework = FRAMEWORK_BY_TYPE[type(tensors[0])]
                plan = group._plans[(op, values, *map(framework.key, tensors))]
            except Exception:  # a new call or a bad one; planning says which
                plan = None
            if plan is None:
                group._require_open()
                plan = Plan(op, group, tensors, values)
                framework = plan.framework
                remember(group, (op, values, *map(framework.key, tensors)), plan)
            subject = 0
            if state is not None:
                if hasattr(state, "_ticket"):  # it comes from compiled code
                    state = TICKETED[group, state._ticket.item()]
                subject = op.admit(plan, tensors, state)
            if out is not None:
                targets, direct = admit_out(plan, tensors, out)
        except Exception as error:
            if not group._ended:
                group._monitor.refuse(op.name, error)
            raise named(op.name, error) from error.__cause__

        monitor = group._monitor
        if not monitor.call_log.enter(plan.fingerprint, plan.text, subject):
            monitor.reject()
        node = end_span = None
        try:
            flags, key = framework.profiler_flag
            if flags[key]:
                end_span = framework.begin_span(f"unicomm.{op.name}")
            if plan.runner is None:
                plan.runner = group._planner.whole_call_runner(plan.call)
            if (
                type(plan.runner) is PointerRunner
                and (group._fast_path.lacks_entry or not plan.has_fast_path)
                and plan.call.outputs
            ):
                plan.add_fast_path(plan.runner, args, out)
            if out is not None:
                results = plan.execute(tensors, None, targets if direct else None)
                for index, target in enumerate(targets):
                    if not direct:
                        framework.copy(target, results[index])
                    framework.mark_written(target)
                return tuple(out) if type(out) is list else out
            if framework.needs_grad(tensors) and op.differentiable:
                node = Node(plan, state)
                return op.result(plan.call, framework.differentiate(node, tensors))
            return op.result(plan.call, plan.execute(tensors, state, None))
        except BaseException as error:
            if node is not None and node.ran:
                raise  # no peer is left waiting; torch's checkpoint ends a recomputation this way
            # Every rank finds a call unsupported alike, before any has sent anything.
            if plan.runner is not None or not isinstance(error, UnsupportedError):
                monitor.abandon(op.name, error)
            raise
        finally:
            if end_span:
                end_span()


def named(op: str, error: Exception) -> Exception:
    """Puts the op's name before the message of a bad-argument error."""
    if type(error) in (TypeError, ValueError):
        error.args = (f"{op}: {error}",)
    return error


def remember(group: Group, key: Hashable, plan: Any) -> Any:
    if len(group._plans) >= _MAX_PLANS:  # token counts make new keys without end
        group._forget_plans()
    group._plans[key] = plan
    return plan
