"""Calls on a group for code that wraps the ops, such as a drop-in process group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from .._contracts.framework import Framework
from .._contracts.spec import Device, DType, Spec, Tensor
from . import carriers, lifetime
from .group import Group

T = TypeVar("T")


def refuse(group: Group, op: str, message: str) -> NoReturn:
    """Raises ValueError for a call that a wrapper around the ops rejects.

    The call counts, so that no peer pairs its own with this rank's next one.
    """
    error = ValueError(f"{op}: {message}")
    group._owner.queue.count_refusal(op, error)
    raise error


def together(group: Group, op: str, calls: Callable[[], T], max_sms: int | None = None) -> T:
    """Runs a wrapper's function, which makes calls on the group, as the one call `op`.

    No other thread's call comes in between. An interrupt between two of them fails the group.
    `max_sms` lowers the group's bound on SMs for these calls, and may differ between ranks.
    """
    return group._owner.together(op, calls, 0, max_sms)


def close_at_exit(group: Group, close: Callable[[], None], is_busy: Callable[[], bool]) -> None:
    """Has `close` end the group and its siblings at exit, if it is still open.

    Groups that are not busy with calls that peers need close first. An error fails the process.
    """
    lifetime.hand_over(group._owner, lifetime.Closer(is_busy, close))


def compares_messages(group: Group) -> bool:
    """Whether a device `send` or `recv` waits for its peer's host, as under `UNICOMM_CHECK=1`."""
    return group._owner.planner.capabilities.checks


def is_cut_off(group: Group) -> bool:
    """Whether the group has failed, or all its other ranks have gone. Any thread may ask."""
    monitor, answers = group._owner.monitor, list[bool]()

    def look() -> None:
        others = (rank for rank in range(monitor.size) if rank != monitor.rank)
        answers.append(bool(monitor.failure()) or all(map(monitor.is_gone, others)))

    monitor.look_if_open(look)
    return any(answers)


def device_waits(group: Group, framework: Framework, device: Device) -> Tensor | None:
    """`Group.stats().waited_for` in int64 nanoseconds, at this point of the current stream.

    It has only the waits that the device has timed. None if no connection so far times any there.
    """
    for connection, connected in group._owner.planner.connections.values():
        if connected == device and connection.asynchronous:
            waits = framework.empty(Spec((group.size,), DType("int64", 8), device))
            if connection.copy_waits(framework.pointer(waits), framework.stream(device)):
                return waits
    return None


def sibling(group: Group, name: str, ranks: Sequence[int]) -> Group:
    """A new group of these ranks, whose calls have an order of their own. Only they call it.

    Unlike `subgroup`, it may form while other threads make calls on `group`, or form siblings under
    other names. A name serves once. A failure of `group` ends the wait for the other ranks.
    """
    made = group._part(f"the set-up of {name}", f"sibling/{name}", [*ranks], needs_parent=True)
    carriers.add(group._owner, made._owner, [*ranks])
    return made
