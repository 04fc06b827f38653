"""A thread for calls into other libraries that may never return."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .outcome import Outcome

T = TypeVar("T")


class Worker:
    """Runs jobs in order. Unlike an executor's, its thread does not keep the process alive."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Outcome[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="unicomm-worker", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Outcome[T]:
        outcome: Outcome[T] = Outcome()
        self._jobs.put((job, outcome))
        return outcome

    def close(self, seconds: float = 0) -> None:
        """Ends the thread after its jobs, and waits so long for that."""
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)

    def _serve(self) -> None:
        while item := self._jobs.get():
            try:
                item[1].set_result(item[0]())
            except Exception as error:
                item[1].set_exception(error)
            del item  # it may hold a user's tensors
