"""What becomes of open groups when the process exits or forks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from multiprocessing import util as multiprocessing_util
from typing import TYPE_CHECKING

from .._contracts.network import Network

if TYPE_CHECKING:
    from .owner import CallOwner

_open_groups: dict[CallOwner, None] = {}
_farewells: dict[Network, Callable[[bool], None]] = {}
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


def before_leaving(network: Network, farewell: Callable[[bool], None]) -> None:
    """Replaces what runs after the groups have closed. It is told if the program has raised."""
    _farewells[network] = farewell


def _close_all() -> None:
    for group in reversed(list(_open_groups)):
        group.close_at_exit()
    for farewell in _farewells.values():
        farewell(hasattr(sys, "last_value"))


def _disown_all() -> None:
    _farewells.clear()
    while _open_groups:
        _open_groups.popitem()[0].disown()
