"""Calls that have been started and have yet to run. They keep their order with all others."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from .._contracts.errors import CommError
from .._health.monitor import Monitor
from .._system.interrupts import reraise_interrupt
from .._system.native import Turn
from .._system.outcome import Outcome
from .._system.worker import Worker
from .turns import abandon

T = TypeVar("T")

# Many callers wait at once, and handing their call to another thread costs more than the call.
_GRACE_SECONDS = 0.0003
_RETRY_SECONDS = 0.002
_THREAD_EXIT_SECONDS = 1.0


class Started(Outcome[T]):
    """A call in the backlog. A thread that waits for it without a limit runs it if it can."""

    def __init__(self, backlog: Backlog, op: str, step: Callable[[], T]) -> None:
        super().__init__()
        self._backlog, self.op = backlog, op
        #: None once it has begun.
        self.step: Callable[[], T] | None = step

    def running(self) -> bool:
        return self.step is None and not self.done()

    def wait(self, seconds: float | None = None) -> bool:
        while seconds is None and not self.done():
            self._backlog.run_if_free(until=self)
            super().wait(_RETRY_SECONDS)
        return self.done() or super().wait(seconds)


class Backlog:
    """Whoever has the turn runs them: the group's thread, a waiter, or the next direct call.

    Callbacks run on the group's thread alone. There no interrupt can lose one.
    """

    def __init__(self, turn: Turn, monitor: Monitor) -> None:
        self._turn, self._monitor = turn, monitor
        #: A call stays here while it runs.
        self._waiting: deque[Started[Any]] = deque()
        #: The calls whose callbacks have yet to run.
        self._unannounced: deque[Started[Any]] = deque()
        self._worker: Worker | None = None
        self._is_attended = False
        turn.set_backlog(self._waiting, self.run_all)

    def add(self, op: str, step: Callable[[], T]) -> Outcome[T]:
        started = Started(self, op, step)
        try:
            if self._turn.is_mine:  # later calls in this turn would not wait for the backlog
                self._run(started)
                return started
            self._waiting.append(started)
            self._unannounced.append(started)
            if not self._is_attended:
                self._worker = self._worker or Worker()
                self._is_attended = True
                self._worker.submit(self._attend)
            return started
        except BaseException as error:
            self._is_attended = False
            abandon(self._monitor, op, error)
            raise

    def run_all(self) -> None:
        """With the turn."""
        while self._waiting:
            self._run_first()

    def run_if_free(self, until: Started[Any]) -> None:
        try:
            self._turn.take_if_free(until.op, self._run_until, until)
        except CommError as error:  # the group has closed, or this is a signal handler's wait
            reraise_interrupt(error)
            if self._turn.is_mine:
                raise
            until._end(None, error)

    def wait_until_empty(self, seconds: float | None = None) -> bool:
        """Without a limit it runs the calls too: an interrupt may have kept one from the thread."""
        return all(started.wait(seconds) for started in tuple(self._waiting)[-1:])

    def close(self) -> None:
        if self._worker:
            self._worker.close(_THREAD_EXIT_SECONDS)

    def _run_until(self, last: Started[Any]) -> None:
        self._turn.settle()
        while self._waiting and not last.done():
            self._run_first()

    def _run_first(self) -> None:
        started = self._waiting[0]
        self._run(started)
        if not started.done():  # an interrupt has ended an earlier attempt, and failed the group
            started._end(None, self._monitor.failure() or CommError(f"{started.op} was abandoned"))
        self._waiting.popleft()

    def _run(self, started: Started[Any]) -> None:
        step, started.step = started.step, None
        if step is None:
            return
        try:
            started._end(self._turn.take(started.op, partial(self._settled, step)), None)
        except BaseException as error:
            reraise_interrupt(error)
            started._end(None, error)

    def _settled(self, step: Callable[[], T]) -> T:
        self._turn.settle()
        return step()

    def _attend(self) -> None:
        time.sleep(_GRACE_SECONDS)
        self._is_attended = False  # first, so that a call that is added from now on is not missed
        for _ in range(len(self._unannounced)):
            started = self._unannounced.popleft()
            started.wait()
            started._announce()
