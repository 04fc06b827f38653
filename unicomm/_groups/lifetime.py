"""What becomes of open groups when the process exits or forks."""

from __future__ import annotations

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Hashable
from multiprocessing import util as multiprocessing_util
from typing import TYPE_CHECKING, NamedTuple

from .._system.interrupts import is_unwinding
from .._system.native import fail_at_exit, note_failing_exits

if TYPE_CHECKING:
    from .owner import CallOwner


class Closer(NamedTuple):
    """How a group ends at exit."""

    #: Whether it has calls under way that peers need.
    is_busy: Callable[[], bool]
    close: Callable[[], None]


is_exiting = False
#: With the closer of a wrapper that ends the group and its siblings, if there is one.
_open_groups: dict[CallOwner, Closer | None] = {}
_farewells: dict[Hashable, Callable[[bool], None]] = {}
_hooked_process: int | None = None


def opened(group: CallOwner) -> None:
    global _hooked_process
    if _hooked_process is None:
        os.register_at_fork(after_in_child=_disown_all)
        note_failing_exits()
    if _hooked_process != os.getpid():
        # Unlike atexit, this also runs in the children of multiprocessing.
        multiprocessing_util.Finalize(None, _close_all, exitpriority=0)
        _hooked_process = os.getpid()
    _open_groups[group] = None


def closed(group: CallOwner) -> None:
    del _open_groups[group]


def hand_over(group: CallOwner, closer: Closer) -> None:
    _open_groups[group] = closer


def keep_store_for(group: CallOwner, job: Hashable = None) -> None:
    """If this process holds the group's store, its exit waits until the other ranks have closed.

    A later group of the same `job` has the same ranks, and so takes the place of an earlier one.
    """
    if group.placement and group.placement.network.holds_store:
        _farewells[job or group.key] = group.monitor.outlast


def _close_all() -> None:
    """Idle groups go first, so that no peer waits in one of them while this rank delivers."""
    global is_exiting
    is_exiting, groups = True, [*_open_groups.items()][::-1]
    wrapped = tuple(f"{group.key}/sibling/" for group, closer in groups if closer)
    closers = [
        closer or Closer(group.has_started_calls, group.close)
        for group, closer in groups
        if not group.key.startswith(wrapped)
    ]
    closers.sort(key=lambda closer: closer.is_busy())
    has_failed = False
    for close in (*(closer.close for closer in closers), *(group.close for group, _ in groups)):
        try:
            close()
        except BaseException as error:  # the other groups must close too, and now in haste
            sys.last_value, has_failed = error, True
            traceback.print_exc()
    for farewell in _farewells.values():
        farewell(is_unwinding())
    if has_failed and multiprocessing.parent_process():  # such a child skips Python's own exit
        raise SystemExit(1)
    if has_failed:
        fail_at_exit()


def _disown_all() -> None:
    _farewells.clear()
    while _open_groups:
        _open_groups.popitem()[0].disown()
