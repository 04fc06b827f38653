"""Messages count for each peer and direction, so one thread may send while another receives."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from .._contracts.errors import CommError
from .._health.bystanders import in_background, is_unawaited
from .._health.history import MESSAGE_OPS
from .._health.monitor import Monitor
from .._system.clock import counting_at_most, wait_until
from .._system.interrupts import is_interrupt
from .queue import Queue, SideStreams
from .unseen import UnseenErrors
from .work import Work

T = TypeVar("T")

#: As a group closes, a receive that has made no progress for so long has no message coming.
_STALLED_SECONDS = 0.5


class Lane(Queue):
    """This rank's sends to one peer, or its receives from one."""

    #: The caller of a message often goes on to wait for another, which depends on it.
    _grace_seconds = 0

    def __init__(
        self, monitor: Monitor, unseen: UnseenErrors, side_streams: SideStreams, op: str, peer: int
    ) -> None:
        super().__init__(monitor, unseen, side_streams)
        self.op, self.peer, self._direction = op, peer, MESSAGE_OPS.index(op)
        self.peers = [peer]
        #: The messages so far. A refused one counts, or the next would take its place.
        self.count = 0
        #: When someone began to wait for the receive that stands open.
        self._first_expected = math.inf

    def message(self, step: Callable[..., T], *args: Any) -> T:
        """Takes the turn for a direct call."""
        if not self.backlog or self.turn.is_mine:
            return self.turn.take(self.op, self._logged, step, args)  # type: ignore[no-any-return]
        stop_expecting = self.expect()
        try:
            return self.turn.take(self.op, self._logged, step, args)  # type: ignore[no-any-return]
        finally:
            stop_expecting()

    def refuse(self, op: str, error: BaseException) -> None:
        self.count += 1
        self.turn.settle()

    def enter(self, fingerprint: int, text: bytes, subject: int = 0) -> None:
        """The backend compares the message with the peer's."""
        self.count += 1
        if failure := self.monitor.failure():
            raise failure
        self.monitor.chain.get_over_failure()

    def expect(self) -> Callable[[], object]:
        self._first_expected = min(self._first_expected, time.monotonic())
        return super().expect()

    def finish(self, work: Work[Any]) -> None:
        """After an interrupt the caller may never look at a receive's tensor, and ask again."""
        try:
            super().finish(work)
        except BaseException as error:
            if self.op == "recv" and is_interrupt(error):
                self.abandon(self.op, error)
            raise

    def _logged(self, step: Callable[..., T], args: tuple[Any, ...]) -> T:
        self._call_log.begin_message(self._direction, self.peer)
        try:
            if self.op == "recv" and is_unawaited():
                return self._standing_open(step, args)
            return step(*args)
        finally:
            self._call_log.end_message(self._direction, self.peer)

    def _standing_open(self, step: Callable[..., T], args: tuple[Any, ...]) -> T:
        """Takes the time before anyone waits out of the statistics, as backends count it all."""
        waits, start = self.monitor.waits, time.monotonic()
        self._first_expected, before = math.inf, waits.totals()[self.peer]
        if self._expected:  # since this thread last looked
            return step(*args)
        try:
            return step(*args)
        finally:
            unawaited = min(self._first_expected, time.monotonic()) - start
            waits.add(self.peer, -min(unawaited, waits.totals()[self.peer] - before))

    def _attend(self, work: Work[Any]) -> None:
        """A receive that nobody waits for yet has no late sender."""
        if self.op == "recv":
            with counting_at_most(self._seconds_expected), in_background(self._is_expected):
                self.finish(work)
        super()._attend(work)

    def _is_expected(self) -> bool:
        return bool(self._expected)

    def _seconds_expected(self) -> float:
        now = time.monotonic()
        return now - min([*self._expected.values()], default=now)


class Lanes:
    """A thread that has a lane's turn must not wait for the group's, as `end` is called with it."""

    def __init__(self, monitor: Monitor, unseen: UnseenErrors) -> None:
        self._monitor, self._unseen = monitor, unseen
        self._lanes: dict[tuple[str, int], Lane] = {}
        #: By peer. Both directions share a stream.
        self._side_streams: dict[int, SideStreams] = defaultdict(dict)
        self._ended: str | None = None

    def of(self, op: str, peer: int) -> Lane:
        if (lane := self._lanes.get((op, peer))) is None:
            if self._ended:
                raise CommError(self._ended)
            new = Lane(self._monitor, self._unseen, self._side_streams[peer], op, peer)
            lane = self._lanes.setdefault((op, peer), new)
            if self._ended:  # another thread has closed the group meanwhile
                lane.end(self._ended)
        return lane

    def each(self, *ops: str) -> list[Lane]:
        """Those of the ops, or all."""
        return [lane for lane in list(self._lanes.values()) if not ops or lane.op in ops]

    def receive_what_has_come(self) -> None:
        """Waits for the started receives whose messages are here or on their way."""
        monitor, lanes = self._monitor, self.each("recv")

        def is_arriving(lane: Lane, count: int) -> bool:
            return lane.count != count or monitor.history.partner(lane.peer, "send") == monitor.rank

        def has_ended() -> bool:
            counts = [lane.count for lane in lanes]
            wait_until(lambda: not any(lane.backlog for lane in lanes), _STALLED_SECONDS)
            busy = [(lane, n) for lane, n in zip(lanes, counts, strict=True) if lane.backlog]
            return not any(is_arriving(*each) for each in busy) or bool(monitor.failure())

        wait_until(has_ended, monitor.timeout)

    def end(self, reason: str) -> None:
        """Refuses further messages."""
        self._ended = reason
        for lane in self.each():
            lane.end(reason)

    def drain(self, error: CommError) -> None:
        """Lets the sends under way finish, and ends the waits of receives with `error`."""
        for op, cancellation in (("send", None), ("recv", error)):
            self._monitor.cancellation = cancellation
            for lane in self.each(op):
                lane.turn.hold(lambda: None)
        self._monitor.cancellation = None
