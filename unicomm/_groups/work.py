"""What `start` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from .._contracts.errors import CommError
from .._contracts.overlap import ThreadState
from .._system.interrupts import reraise_interrupt
from .._system.outcome import Outcome

T = TypeVar("T")


class Work(Generic[T]):
    """A call that has been started, as `unicomm.start` and `enqueue` return it.

    You may drop it: the call still runs.
    """

    def wait(self) -> T:
        """Returns the call's result, or raises its error. It may be repeated.

        On a device it makes the current stream wait, and not the host.
        """
        return self._wait()

    def done(self) -> bool:
        """Whether the call has ended, on its device too. It never blocks."""
        return self._done()

    @property
    def outcome(self) -> Outcome[T]:
        """The host's part of the call. On a device it has ended once the work is queued."""
        raise NotImplementedError

    def on_its_stream(self, step: Callable[[], object]) -> None:
        """Runs `step` with the call's stream as the current one, if it has one."""
        step()

    def _wait(self) -> T:
        raise NotImplementedError

    def _done(self) -> bool:
        raise NotImplementedError


class BackloggedWork(Work[T]):
    """A call in a backlog."""

    def __init__(self, outcome: Outcome[T], state: ThreadState | None = None) -> None:
        self._outcome, self._state = outcome, state

    @property
    def outcome(self) -> Outcome[T]:
        return self._outcome

    def _wait(self) -> T:
        result = self._outcome.result()
        if self._state:
            self._state.finish()
        return result

    def _done(self) -> bool:
        return self._outcome.done()


class MadeWork(Work[T]):
    """A call that is made at once. A bad argument raises here, and a failure is kept for `wait`."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._failure: CommError | None = None
        try:
            self._result = call()
        except CommError as error:
            reraise_interrupt(error)
            self._failure = error

    @property
    def outcome(self) -> Outcome[T]:
        outcome: Outcome[T] = Outcome()
        if self._failure:
            outcome.set_exception(self._failure)
        else:
            outcome.set_result(self._result)
        return outcome

    def _wait(self) -> T:
        if self._failure:
            raise self._failure
        return self._result

    def _done(self) -> bool:
        return True
