"""The asynchronous CPU collectives of one group."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from unicomm.plugin import Worker

# Many callers wait at once, and handing their job to another thread costs more than the job.
_GRACE_SECONDS = 0.0003


class Backlog:
    """Runs jobs in order, on its own thread or on one that would otherwise wait for them."""

    def __init__(self) -> None:
        #: A job stays here while it runs.
        self.jobs: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._turn, self._busy = threading.Condition(), False
        self._worker: Worker | None = None
        self._woken = False

    def add(self, job: Callable[[], None]) -> Future[None]:
        outcome: Future[None] = Future()
        self.jobs.append((job, outcome))
        if not self._woken:
            self._woken, self._worker = True, self._worker or Worker()
            self._worker.submit(self._attend)
        return outcome

    def hurry(self, outcome: Future[Any]) -> None:
        while self._step(until=outcome):
            pass

    def finish(self) -> None:
        while self._step():
            pass

    def close(self, seconds: float) -> None:
        if self._worker:
            self._worker.close(seconds)

    def _attend(self) -> None:
        time.sleep(_GRACE_SECONDS)
        self._woken = False
        self.finish()

    def _step(self, until: Future[Any] | None = None) -> bool:
        """Runs the next job, unless `until` has begun.

        It waits its turn, as the thread that has it may leave while the worker is in a callback.
        """
        with self._turn:
            while not (begun := until and (until.running() or until.done())) and self._busy:
                self._turn.wait()
            if begun or not self.jobs:
                return False
            job, outcome = self.jobs[0]
            self._busy = outcome.set_running_or_notify_cancel()
        failure = None
        try:
            job()
        except BaseException as error:
            failure = error
        with self._turn:  # first, as the future's callbacks may make calls
            self.jobs.popleft()
            self._busy = False
            self._turn.notify_all()
        if failure is None:
            outcome.set_result(None)
        else:
            outcome.set_exception(failure)
            if not isinstance(failure, Exception):  # Ctrl-C
                raise failure
        return True
