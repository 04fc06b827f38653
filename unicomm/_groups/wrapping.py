"""Calls on a group for code that wraps the ops, such as a drop-in process group."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NoReturn, TypeVar

from .._contracts.errors import PeerLostError, late_to_join
from .._contracts.framework import Framework
from .._contracts.spec import Device, DType, Spec, Tensor
from .._health.monitor import Monitor
from .._system.clock import awake_since, wait_until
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


def lost_senders(group: Group) -> list[int]:
    """The ranks whose loss should end a receive from any source. Any thread may ask.

    Those are the ones that have died on this host, or else all others if none can send any more.
    """
    monitor, lost = group._owner.monitor, list[int]()

    def look() -> None:
        history, others = monitor.history, [r for r in range(monitor.size) if r != monitor.rank]
        is_cut_off = monitor.failure() or all(map(monitor.is_gone, others))
        known = others if is_cut_off else history.near
        died = [rank for rank in known if monitor.is_gone(rank) and not history.has_closed(rank)]
        lost.extend(died or (others if is_cut_off else ()))

    monitor.look_if_open(look)
    return lost


def await_ranks(world: Group | None, absent: Callable[[], Iterable[int]], timeout: float) -> None:
    """Waits until `absent()` is empty, for ranks that are due elsewhere, as at a store.

    They have their numbers in `world`, or else in the job. An error names the rank at the root, as
    in a call on `world`, but spares that group. Until the timeout only the first rank is read.
    """
    monitor, start = world and world._owner.monitor, time.monotonic()

    def watch(monitor: Monitor, rank: int) -> None:
        monitor.note_wait([rank], awake_since(start))
        if rank in monitor.history.near and monitor.is_gone(rank) and rank in absent():
            raise monitor.blame(PeerLostError(f"rank {rank} exited before it joined", [rank]))

    def have_all_come() -> bool:
        first = next(iter(absent()), None)
        if monitor and first is not None:
            monitor.look_if_open(partial(watch, monitor, first))
        return first is None

    if not wait_until(have_all_come, timeout) and (late := [*absent()]):
        error = late_to_join(late, timeout)
        error.job_ranks = error.ranks
        if monitor:
            monitor.look_if_open(partial(monitor.pass_on_blame, error))
        raise error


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
