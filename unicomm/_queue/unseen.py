"""The errors of started calls, until the program has seen them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._contracts.errors import CommError, PeerLostError
from .._health.monitor import Monitor
from .._system.interrupts import ignoring

if TYPE_CHECKING:
    from .work import Work


class UnseenErrors:
    """A group's. Each is raised once: by its `wait`, or by the next call, `close` or the exit."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        #: Those whose errors have spared the group.
        self.works: list[Work[Any]] = []
        #: A failure of the group needs no list, as every later call raises it anyway.
        self._failure: BaseException | None = None
        self._knows_of_failure = False

    def add(self, work: Work[Any], error: BaseException) -> None:
        if work._queue.ended or error is self._monitor.cancellation:
            return
        # Ranks end in any order, so a receive that was left open may well see its sender go.
        if work.name == "recv" and isinstance(error, PeerLostError):
            return
        if self._has_failed():
            self._failure = self._failure or error
        else:
            self.works.append(work)

    def note_seen(self, number: int | None = None) -> None:
        """The program has got the error of the work with this number, or that of a direct call."""
        for work in [work for work in self.works if work._number == number]:
            with ignoring(ValueError):  # another thread has just taken it
                self.works.remove(work)
        self._knows_of_failure = self._has_failed()

    def take(self, before: Work[Any] | None = None) -> BaseException | None:
        """The oldest error, or that of a work that was started before this one in its queue."""
        for work in [*self.works]:
            is_due = before is None or (
                work._queue is before._queue and work._number < before._number
            )
            if is_due and work._ending:
                self.note_seen(work._number)
                return work._ending[1]
        return None

    def take_last(self) -> BaseException | None:
        """As the group closes."""
        failure, self._failure = self._failure, None
        error = None if self._knows_of_failure else self.take() or failure
        self.works.clear()
        return error

    def _has_failed(self) -> bool:
        failures: list[CommError | None] = []
        self._monitor.look_if_open(lambda: failures.append(self._monitor.failure()))
        return any(failures)
