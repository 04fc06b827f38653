"""The one thing to wait for."""

from __future__ import annotations

import contextvars
import itertools
import numbers
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .._contracts.errors import CommError, CommTimeoutError, MismatchError
from .._system.outcome import Outcome
from .._transport.peers import IS_AWAITED

if TYPE_CHECKING:
    from .._groups.group import Group
    from .queue import Queue
    from .side_stream import Place

T = TypeVar("T")

_WAYS = {"send": "to", "recv": "from"}

_numbers = itertools.count()


class Work(Generic[T]):
    """A call that has been started, as `unicomm.start` and `enqueue` return it.

    Any thread may use it. You may drop it: the call still runs, and the group raises its error.
    """

    #: The result and the error.
    _ending: tuple[Any, BaseException | None] | None = None
    #: Made on demand, as a Future takes as long to make as a small call to run.
    _outcome: Outcome[T] | None = None
    #: On a device: where the call ends.
    _place: Place | None = None
    #: Of a `recv`: empty until someone waits. A backend holds this, as the work holds the tensor.
    _awaited: set[bool] | None = None

    def __init__(
        self,
        name: str,
        queue: Queue,
        calls: Callable[[], T] | None = None,
        before_result: Callable[[], None] | None = None,
    ) -> None:
        self.name, self._queue, self._number = name, queue, next(_numbers)
        self._before_result = before_result
        #: Of a message: its peer.
        self.peers = queue.peers
        #: None once they have begun.
        self._calls = calls
        if name == "recv":
            self._awaited = set()

    def wait(self, timeout: float | None = None) -> T:
        """Returns the call's result, or raises its error. It may be repeated.

        On a device it makes the current stream wait, and not the host. It also raises the error of
        an earlier call on the group that nobody has waited for, once. After `timeout` seconds it
        raises `CommTimeoutError`, and leaves the call running.
        """
        queue = self._queue
        if timeout is not None:
            _require_seconds(timeout)
        if self._ending is None:
            stop_expecting = self.expect()
            try:
                if timeout is None:
                    self.finish()
                elif not self.outcome.wait(timeout):
                    raise self._lateness(timeout)
            finally:
                stop_expecting()
        result: T
        result, error = self._ending  # type: ignore[misc]
        if self._place:
            if self._awaited is not None:
                self._awaited.add(True)
            self._place.join(result)
        if error is not None:
            queue.unseen.note_seen(self._number)
            if not queue.ended:  # now that the program hears of it, it may pass the blame on
                queue.monitor.look_if_open(queue.monitor.failure)
            raise error
        if queue.unseen.works and (earlier := queue.unseen.take(before=self)):
            raise earlier
        if self._before_result:
            self._before_result()
        return result

    def done(self) -> bool:
        """Whether the call has ended, on its device too. It never blocks."""
        if self._ending is None:
            self._queue.note_poll()
            return False
        return not self._place or self._place.is_reached()

    @property
    def outcome(self) -> Outcome[T]:
        """The host's part of the call. On a device it has ended once the work is queued."""
        if self._outcome is None:
            note_seen = partial(self._queue.unseen.note_seen, self._number)
            outcome: Outcome[T] = Outcome(on_error_read=note_seen)
            outcome._on_wait = self._queue.note_poll
            vars(self).setdefault("_outcome", outcome)
            self._announce()
        return self._outcome  # type: ignore[return-value]

    def expect(self) -> Callable[[], object]:
        """Says that the program waits, so that a `recv` can time out. Returns what undoes it."""
        if self._awaited is not None:  # a stream that waits cannot stop doing so
            self._awaited.add(True)
        return self._queue.expect()

    def standing_open(self, receive: Callable[[], T]) -> T:
        """Makes this work's `recv` on a device, with no timeout until `wait` or `expect`."""
        context = contextvars.copy_context()
        context.run(IS_AWAITED.set, partial(bool, self._awaited))
        return context.run(receive)

    def on_its_stream(self, step: Callable[[], object]) -> None:
        """Runs `step` with the call's stream as the current one, if it has one."""
        if self._place:
            self._place.side.call(step)
        else:
            step()

    @property
    def is_captured(self) -> bool:
        """Whether the call has gone into a graph, so that `done` stays false."""
        return bool(self._place and self._place.is_captured)

    def finish(self) -> None:
        """Returns when the outcome has ended. It may run the call, but raises no error of it."""
        self._queue.finish(self)

    def _lateness(self, timeout: float) -> CommTimeoutError:
        whose = "".join(f" {_WAYS[self.name]} rank {peer}" for peer in self.peers)
        late = f"{self.name}{whose} did not finish within {timeout:g} s"
        error, monitor = CommTimeoutError(late, self.peers), self._queue.monitor
        if self.peers or self.name not in _WAYS:  # no one rank is late for a recv from any
            monitor.look_if_open(partial(monitor.blame_lateness, error))
        return error

    def _end(self, result: T | None, error: BaseException | None) -> None:
        """Wakes the waiters. Only the first ending counts."""
        if self._ending is None and error is not None:
            self._queue.unseen.add(self, error)  # first, so that a waiter can take it out again
        ending = vars(self).setdefault("_ending", (result, error))
        if self._outcome:
            self._outcome._end(*ending)

    def _announce(self) -> None:
        """Runs the outcome's callbacks, if the call has ended."""
        if self._outcome and self._ending:
            self._outcome._end(*self._ending)
            self._outcome._announce()


def _require_seconds(timeout: object) -> None:
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"wait: timeout must be a number of seconds, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError(f"wait: timeout must be at least 0 seconds, not {timeout!r}")


class Promise(Work[T]):
    """The work of a "send" or "recv" that its maker ends, as one that is matched by a tag."""

    def __init__(self, group: Group, op: str, peer: int | None) -> None:
        owner = group._owner
        super().__init__(op, owner.queue if peer is None else owner.lanes.of(op, peer))
        if self._queue.ended:
            raise CommError(self._queue.ended)

    def end(self, result: T, error: BaseException | None = None, place: Any = None) -> None:
        """Only the first call counts. `place` is from `SideStream.start`, and is marked now."""
        if place:
            self._place = place.mark()
        if isinstance(error, MismatchError):
            self._queue.monitor.look_if_open(partial(self._queue.monitor.blame, error))
        self._end(result, error)
        self._announce()

    def finish(self) -> None:
        if self._queue.ended:  # in a forked child, no thread is left to end it
            self.end(None, CommError(self._queue.ended))  # type: ignore[arg-type]
        self.outcome.wait()
