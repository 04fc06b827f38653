"""A thread for calls into other libraries that may never return."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as _Pending
from typing import Any, TypeVar

T = TypeVar("T")
TICK_SECONDS = 0.02


class Worker:
    """Runs jobs in order. Unlike an executor's, its thread does not keep the process alive."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="unicomm-worker", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def close(self, seconds: float = 0) -> None:
        """Ends the thread after its jobs, and waits so long for that."""
        self._jobs.put(None)
        self._thread.join(seconds)

    def _serve(self) -> None:
        while item := self._jobs.get():
            try:
                item[1].set_result(item[0]())
            except Exception as error:
                item[1].set_exception(error)
            del item  # it may hold a user's tensors


def outcome(future: Future[T], tick: Callable[[], None]) -> T:
    """Waits for a job. `tick` ends the wait by raising, and so does Ctrl-C."""
    while True:
        try:
            future.exception(TICK_SECONDS)
        except _Pending:
            tick()
        else:
            return future.result()
