"""The result of work on another thread."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from .interrupts import ignoring, reraise_interrupt
from .log import log

T = TypeVar("T")
TICK_SECONDS = 0.02


class Outcome(futures.Future[T]):
    """A Future that is safe to wait for on the main thread.

    Ctrl-C can leave an ordinary Future's lock held, and the thread that would finish it then hangs.
    This one is read without a lock. It cannot be cancelled.
    """

    #: Called on every tick of a wait.
    _on_wait: Callable[[], object] | None = None

    def __init__(self, on_error_read: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._on_error_read = on_error_read
        #: Whoever takes the one item out tells the base class.
        self._untold = [True]
        #: The result and the error. Only the first pair counts.
        self._endings: list[tuple[Any, BaseException | None]] = []
        self._callbacks: deque[Callable[[futures.Future[T]], object]] = deque()
        #: Held until the end. It only wakes waiters, who also look by themselves on every tick.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def done(self) -> bool:
        return bool(self._endings)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it is done within that time. Unlike `result`, this raises nothing of its own."""
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while not self._endings and (left := deadline - time.monotonic()) > 0:
            if self._on_wait:
                self._on_wait()
            if self._unfinished.acquire(timeout=min(left, TICK_SECONDS)):
                self._unfinished.release()
        return self.done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.wait(timeout):
            raise futures.TimeoutError
        error = self._endings[0][1]
        if error is not None and self._on_error_read:
            self._on_error_read()
        return error

    def result(self, timeout: float | None = None) -> T:
        if (error := self.exception(timeout)) is not None:
            raise error
        result: T = self._endings[0][0]
        return result

    def cancel(self) -> bool:
        return False

    def add_done_callback(self, fn: Callable[[futures.Future[T]], object]) -> None:
        self._callbacks.append(fn)
        if self.done():
            self._run_callbacks()

    def set_result(self, result: T) -> None:
        if self._end(result, None):
            self._announce()

    def set_exception(self, exception: BaseException | None) -> None:
        if self._end(None, exception):
            self._announce()

    def _end(self, result: T | None, error: BaseException | None) -> bool:
        """Wakes the waiters. False if it had ended already."""
        self._endings.append(ending := (result, error))
        if self._endings[0] is not ending:
            return False
        self._unfinished.release()
        return True

    def _announce(self) -> None:
        result, error = self._endings[0]
        with ignoring(IndexError):
            self._untold.pop()
            if error is None:  # for `concurrent.futures.wait`, which reads the base class's state
                super().set_result(result)
            else:
                super().set_exception(error)
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            with ignoring(IndexError):  # another thread has taken the last one
                callback = self._callbacks.popleft()
                try:
                    callback(self)
                except Exception as error:
                    reraise_interrupt(error)
                    log.exception("a callback has raised")


def result_of(outcome: Outcome[T], tick: Callable[[], None]) -> T:
    """Waits for it. `tick` ends the wait by raising, and so does Ctrl-C."""
    while not outcome.wait(TICK_SECONDS):
        tick()
    return outcome.result()
