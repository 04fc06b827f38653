"""The path that every op takes from its arguments to a runner: check, enter, choose, run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .._contracts.errors import UnsupportedError
from .._contracts.op import Op
from .._groups.group import Group
from .._groups.resolving import resolve
from .._groups.world import default_group
from .._queue.queue import Queue
from .._system.native import Starter
from . import watching
from .node import record
from .outputs import listed
from .request import ASKING, Asked, Request

T = TypeVar("T")


def run(op: Op, group: Any, args: tuple[Any, ...], out: Any = None, state: Any = None) -> Any:
    """Makes one collective call of an op, and returns what `op.result` makes of its outputs.

    `group` and `out` are the user's, `args` go to `op.bind`, and `state` to `op.admit`. Let its
    exceptions pass: `unicomm.explain` and `unicomm.start` may call an op's function an extra time,
    and `run` ends that call with one.
    """
    # Small messages pay for every line here.
    if type(group) is not Group:
        if type(group) is Starter:
            return group.start(op, args, out)
        if group is ASKING:
            raise Asked(op, args, out, state)
        group = default_group() if group is None else resolve(group)
    # It takes the group's turn, and calls its first argument unless it knows the call already.
    return group._owner.fast_path.call(_run_collective, op, group, args, out, state)


def run_request(request: Request, queue: Queue) -> Any:
    """With the queue's turn."""
    queue.checked(request.op.name, request.check)
    if request.operators:
        return watching.show(request, queue, _enter_and_run)
    if request.state is None and queue is request.group._owner.queue:
        request.plan.offer_to_fast_path(request)
    return _enter_and_run(request, queue, _result)


def _run_collective(op: Op, group: Group, args: tuple[Any, ...], out: Any, state: Any) -> Any:
    return run_request(Request(op, group, args, out, state), group._owner.queue)


def _enter_and_run(request: Request, queue: Queue, execute: Callable[[Request], T]) -> T:
    plan = request.plan
    queue.enter(plan.fingerprint, plan.text, request.subject)
    plan.totals[0] += 1
    plan.totals[1] += plan.nbytes
    flags, key = plan.framework.profiler_flag
    end_span = plan.framework.begin_span(f"unicomm.{plan.op.name}") if flags[key] else None
    try:
        if plan.runner is None:
            try:
                plan.choose()
            except UnsupportedError:
                queue.turn.settle()  # every rank finds it so, before any has sent anything
                raise
        return execute(request)
    finally:
        if end_span:
            end_span()


def _result(request: Request) -> Any:
    plan, tensors, state, targets = request.plan, request.tensors, request.state, request.targets
    op, framework = plan.op, plan.framework
    if targets is not None:
        results = plan.execute(tensors, state, targets if request.is_direct else None)
        for index, given in enumerate(listed(request.out)):
            if not request.is_direct:
                framework.copy(targets[index], results[index])
            framework.mark_written(given)
        return request.given_out()
    if op.differentiable and framework.needs_grad(tensors):
        return record(plan, state, tensors)
    return op.result(plan.call, plan.execute(tensors, state, None))
