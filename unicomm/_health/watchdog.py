"""Watches a group's device work from a thread, as the user's may be blocked in the framework."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from .._contracts.errors import CommError
from .._system.clock import awake_since

if TYPE_CHECKING:
    from .monitor import Monitor

_PATROL_SECONDS = 0.05


class Watchdog:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._closing = threading.Event()
        #: By rank that is behind this one: its calls. And since when that has been so.
        self._progress: dict[int, int] = {}
        self._since = time.monotonic()
        self._thread = threading.Thread(target=self._patrol, name="unicomm", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _patrol(self) -> None:
        with contextlib.suppress(CommError):  # the call log has it, and the next call raises it
            while not self._closing.wait(_PATROL_SECONDS):
                self._monitor.check_peers()
                self._monitor.compare_device_work()
                if late := self._stalled() or self._silent():
                    raise self._monitor.fail(self._monitor.timeout_error(late))

    def _stalled(self) -> list[int]:
        """The ranks that are behind, if none of them has made a call for the whole timeout."""
        history = self._monitor.history
        ranks = history.behind([*history.near, *self._monitor.watched])
        progress = {rank: history.calls(rank) for rank in ranks}
        if not progress or progress != self._progress:
            self._progress, self._since = progress, time.monotonic()
        waited = awake_since(self._since)
        self._monitor.note_wait(ranks, waited)
        return ranks if waited > self._monitor.timeout else []

    def _silent(self) -> list[int]:
        monitor = self._monitor
        return [r for r in monitor.watched if monitor.history.silence(r) > monitor.timeout]
