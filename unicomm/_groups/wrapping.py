"""Calls on a group for code that wraps the ops, such as a drop-in process group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from .._contracts.errors import CommError, UnsupportedError
from .._contracts.framework import Framework
from .._contracts.spec import CPU, Device, Tensor
from .._registry.frameworks import framework_of
from .._system.interrupts import ignoring, reraise_interrupt
from .group import Group, in_parents_numbers
from .work import BackloggedWork, Work

T = TypeVar("T")


def refuse(group: Group, op: str, message: str) -> NoReturn:
    """Raises ValueError for a call that a wrapper around the ops rejects.

    The call counts, so that no peer pairs its own with this rank's next one.
    """
    error = ValueError(f"{op}: {message}")
    group._owner.count_refusal(op, error)
    raise error


def together(group: Group, op: str, calls: Callable[[], T], max_sms: int | None = None) -> T:
    """Runs a wrapper's function, which makes calls on the group, as the one call `op`.

    No other thread's call comes in between. An interrupt between two of them fails the group.
    `max_sms` lowers the group's bound on SMs for these calls, and may differ between ranks.
    """
    owner = group._owner
    if max_sms is None:
        return owner.together(op, calls)
    return owner.together(op, lambda: owner.within_sms(max_sms, calls))


def enqueue(
    group: Group, op: str, calls: Callable[[], T], tensors: Sequence[Tensor] = ()
) -> Work[T]:
    """Like `together`, but returns at once. The calls run before any that are made later.

    `tensors` are all that they read or write. If the first is on a device, the calls are queued now
    on the group's stream. Otherwise they may run on any thread, so `calls` must set whatever
    thread-local state it needs.
    """
    framework, device = place_of(tensors)
    if framework and device != CPU:
        return group._owner.start_on_device(op, calls, framework, device, tensors)
    if framework:  # the thread that runs them may by then be tracing something else
        calls = partial(framework.unwatched, calls)
    return BackloggedWork(group._owner.start(op, calls))


def compares_messages(group: Group) -> bool:
    """Whether a device `send` or `recv` waits for its peer's host, as under `UNICOMM_CHECK=1`."""
    return group._owner.planner.capabilities.checks


def sibling(group: Group, name: str, ranks: Sequence[int]) -> Group:
    """A new group of these ranks, whose calls have an order of their own. Only they call it.

    Unlike `subgroup`, it may form while other threads make calls on `group`, or form siblings under
    other names. A name serves once. A failure of `group` ends the wait for the other ranks.
    """
    members, owner = [*ranks], group._owner
    raise_if_exited = group._exit_poll(members)

    def check_parent() -> None:
        owner.require_open()
        owner.monitor.look_if_open(owner.monitor.check)

    def poll() -> None:
        check_parent()
        owner.monitor.look_if_open(raise_if_exited)

    check_parent()
    try:
        return group._form(f"sibling/{name}", members, poll)
    except CommError as error:
        reraise_interrupt(error)
        check_parent()
        raise in_parents_numbers(f"the set-up of {name}", error, members) from None


def place_of(operands: Sequence[Any]) -> tuple[Framework | None, Device]:
    """The framework and device of the first tensor among the operands, if it has them."""
    with ignoring(TypeError, UnsupportedError):  # the call's own checks name the argument
        for operand in operands:
            if framework := framework_of(operand):
                return framework, framework.device(operand)
    return None, CPU
