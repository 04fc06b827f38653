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
        thread = threading.Thread(target=self._serve, name="unicomm-worker", daemon=True)
        self._thread: threading.Thread | None = thread
        thread.start()

    def submit(self, job: Callable[[], T]) -> Outcome[T]:
        """Queues the job. The outcome gets its result or its exception."""
        outcome: Outcome[T] = Outcome()
        self._jobs.put((job, outcome))
        return outcome

    def close(self, seconds: float = 0) -> None:
        """Ends the thread after its jobs, and waits so long for that."""
        self._jobs.put(None)
        # Freeing a Thread runs a callback, and Python drops an exception that is raised in one.
        # Left to the garbage collector, that would happen in some later call, and lose its Ctrl-C.
        thread, self._thread = self._thread, None
        if thread and thread is not threading.current_thread():
            thread.join(seconds)

    def _serve(self) -> None:
        while item := self._jobs.get():
            try:
                item[1].set_result(item[0]())
            except Exception as error:
                item[1].set_exception(error)
            del item  # it may hold a user's tensors
