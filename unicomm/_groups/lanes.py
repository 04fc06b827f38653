"""Messages count for each peer and direction, so one thread may send while another receives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._contracts.errors import CommError
from .._health.history import MESSAGE_OPS
from .._health.monitor import Monitor
from .backlog import Backlog
from .plan_cache import PlanCache
from .turns import new_turn


class Lane:
    """This rank's sends to one peer, or its receives from one."""

    def __init__(self, monitor: Monitor, op: str, peer: int) -> None:
        self.op, self.peer = op, peer
        self.turn, self.plans = new_turn(monitor), PlanCache()
        self.backlog = Backlog(self.turn, monitor)
        #: The messages so far. A refused one counts, or the next would take its place.
        self.count = 0
        self._call_log, self._direction = monitor.call_log, MESSAGE_OPS.index(op)

    def message(self, step: Callable[..., None], *args: Any) -> None:
        """Runs `step(lane, *args)` as the next message."""
        self.turn.take(self.op, self._counted, step, args)

    def _counted(self, step: Callable[..., None], args: tuple[Any, ...]) -> None:
        self.count += 1
        self._call_log.begin_message(self._direction, self.peer)
        try:
            step(self, *args)
        finally:
            self._call_log.end_message(self._direction, self.peer)


class Lanes:
    """A thread that has a lane's turn must not wait for the group's, as `end` is called with it."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._lanes: dict[tuple[str, int], Lane] = {}
        self._ended: str | None = None

    def of(self, op: str, peer: int) -> Lane:
        if (lane := self._lanes.get((op, peer))) is None:
            if self._ended:
                raise CommError(self._ended)
            lane = self._lanes.setdefault((op, peer), Lane(self._monitor, op, peer))
            if self._ended:  # another thread has closed the group meanwhile
                lane.turn.end(CommError, self._ended)
        return lane

    def each(self, *ops: str) -> list[Lane]:
        """Those of the ops, or all."""
        return [lane for lane in list(self._lanes.values()) if not ops or lane.op in ops]

    def finish_started_sends(self, seconds: float | None = None) -> bool:
        """False if one is still under way after so long."""
        return all(lane.backlog.wait_until_empty(seconds) for lane in self.each("send"))

    def end(self, reason: str) -> None:
        """Refuses further messages."""
        self._ended = reason
        for lane in self.each():
            lane.turn.end(CommError, reason)

    def drain(self, error: CommError) -> None:
        """Lets the sends under way finish, and ends the waits of receives with `error`."""
        for op, cancellation in (("send", None), ("recv", error)):
            self._monitor.cancellation = cancellation
            for lane in self.each(op):
                lane.turn.hold(lambda: None)
        self._monitor.cancellation = None

    def close(self) -> None:
        """Ends the threads of started messages."""
        for lane in self.each():
            lane.backlog.close()
