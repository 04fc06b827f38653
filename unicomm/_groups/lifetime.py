"""What becomes of open groups when the process exits or forks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable
from multiprocessing import util as multiprocessing_util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .owner import CallOwner

_open_groups: dict[CallOwner, None] = {}
_farewells: dict[Hashable, Callable[[bool], None]] = {}
_hooked_process: int | None = None


def opened(group: CallOwner) -> None:
    global _hooked_process
    if _hooked_process is None:
        os.register_at_fork(after_in_child=_disown_all)
    if _hooked_process != os.getpid():
        # Unlike atexit, this also runs in the children of multiprocessing.
        multiprocessing_util.Finalize(None, _close_all, exitpriority=0)
        _hooked_process = os.getpid()
    _open_groups[group] = None


def closed(group: CallOwner) -> None:
    del _open_groups[group]


def keep_store_for(group: CallOwner, job: Hashable = None) -> None:
    """If this process holds the group's store, its exit waits until the other ranks have closed.

    A later group of the same `job` has the same ranks, and so takes the place of an earlier one.
    """
    if group.placement and group.placement.network.holds_store:
        _farewells[job or group.key] = group.monitor.outlast


def _close_all() -> None:
    for group in reversed(list(_open_groups)):
        group.close_at_exit()
    has_raised = hasattr(sys, "last_value")
    for farewell in _farewells.values():
        farewell(has_raised)


def _disown_all() -> None:
    _farewells.clear()
    while _open_groups:
        _open_groups.popitem()[0].disown()
