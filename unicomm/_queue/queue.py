"""One order of calls: a group's collectives, or its messages in one direction with one peer."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from .._contracts.arguments import named
from .._contracts.errors import CommError
from .._contracts.framework import Framework
from .._contracts.overlap import StreamCalls, ThreadState
from .._contracts.spec import CPU, Device, Tensor
from .._health import bystanders
from .._health.history import refusal_signature
from .._health.monitor import Monitor
from .._system.interrupts import is_interrupt, reraise_interrupt
from .._system.native import Starter, Turn
from .._system.worker import Worker
from .operands import place_of
from .side_stream import Place, SideStream
from .turns import abandon, new_turn
from .unseen import UnseenErrors
from .work import Work

if TYPE_CHECKING:
    from .._contracts.op import Op
    from .._groups.group import Group

T = TypeVar("T")
SideStreams = dict[tuple[Framework, Device], SideStream]

_RETRY_SECONDS = 0.002
_THREAD_EXIT_SECONDS = 1.0
#: After a poll, the program counts as waiting for so long.
_POLLING_SECONDS = 1.0
#: They take the turn, but peers make no such call.
_UNCOUNTED = ("adopt", "check", "shrink")


def enqueue(
    group: Group,
    op: str,
    calls: Callable[[], T],
    tensors: Sequence[Tensor] = (),
    *,
    max_sms: int | None = None,
    after: Any = None,
    peer: int | None = None,
) -> Work[T]:
    """Like `together`, but returns at once. The calls run before any that are made later.

    `tensors` are all that they read or write. If the first is on a device, the calls are queued now
    on the group's stream, behind the current stream or else behind the event `after`. Otherwise
    they may run on any thread, so `calls` must set whatever thread-local state it needs.

    With a `peer`, `op` is "send" or "recv", and the calls are messages with that peer on CPU.
    """
    owner = group._owner
    if peer is not None:
        return owner.lanes.of(op, peer).start(op, calls)
    framework, device = place_of(tensors)
    if framework and device != CPU:
        return owner.start_on_device(op, calls, framework, device, tensors, max_sms, after)
    return owner.queue.start(op, partial(_unwatched, framework, calls) if framework else calls)


def _unwatched(framework: Framework, calls: Callable[[], T]) -> T:
    """The thread that runs a started call may by then be tracing something else."""
    for probe, idle in framework.idle_probes:
        if probe() is not idle:
            return framework.unwatched(calls)
    return calls()


class Queue:
    """A call is `turn.take(op, step)`, whose step does `checked`, then `enter`, then its work.

    A started call on CPU waits in the backlog. Whoever has the turn runs it: the queue's thread, a
    waiter, or the next direct call. On a device it is made at once, on a side stream.
    """

    #: For messages: the one peer.
    peers: Sequence[int] = ()
    #: Many callers wait at once, and handing their call to another thread costs more than the call.
    _grace_seconds = 0.0003
    #: For collectives: `Starter`, with the group's arguments given.
    new_starter: Callable[..., Starter] | None = None
    #: Starts a repeated collective on the latest side stream, if its framework allows.
    starter: Starter | None = None

    def __init__(self, monitor: Monitor, unseen: UnseenErrors, side_streams: SideStreams) -> None:
        self.monitor, self.unseen, self._side_streams = monitor, unseen, side_streams
        self._call_log = monitor.call_log
        #: Why it takes no more calls.
        self.ended: str | None = None
        #: A call stays here while it runs.
        self.backlog: deque[Work[Any]] = deque()
        self.turn: Turn = new_turn(monitor, unseen)
        self.turn.set_backlog(self.backlog, unseen.works, self._before_direct_call)
        #: Used only as a lock that no interrupt can leave held.
        self._admission = new_turn(monitor, unseen)
        #: The calls whose callbacks have yet to run. On the queue's thread no interrupt loses one.
        self._unannounced: deque[Work[Any]] = deque()
        self._worker: Worker | None = None
        self._bell: SimpleQueue[bool] = SimpleQueue()
        self._has_rung = False
        #: Since when each waiter has waited.
        self._expected: dict[object, float] = {}
        self._polled_at = -math.inf

    # The steps of a call, for the thread that has the turn.

    def checked(self, op: str, check: Callable[..., T], *args: Any) -> T:
        """Runs the checks of a call. If they raise, the call is refused and the error named."""
        try:
            return check(*args)
        except Exception as error:
            reraise_interrupt(error)
            self.refuse(op, error)
            raise named(op, error) from error.__cause__

    def refuse(self, op: str, error: BaseException) -> None:
        """Counts a call that never starts, so that no peer pairs its own with the next one."""
        if not self._call_log.enter(*refusal_signature(op, error), 0):
            self.monitor.rejection()
        self.turn.settle()

    def enter(self, fingerprint: int, text: bytes, subject: int = 0) -> None:
        """Counts the call and compares it with the peers'. Nothing may be sent before this."""
        bystanders.note_call()
        if not self._call_log.enter(fingerprint, text, subject):
            raise self.monitor.rejection()

    def admit_alone(self, admit: Callable[..., int], *args: Any) -> int:
        """Runs an `Op.admit` while no other thread is in one."""
        subject: list[int] = []
        if not self._admission.hold(lambda: subject.append(admit(*args)), self.monitor.timeout):
            # Its thread is in a signal handler, which waits for this call.
            rank = self.monitor.rank
            stuck = CommError(f"rank {rank} made a call in the middle of start", [rank])
            raise self.monitor.fail_if_open(stuck)
        return subject[0]

    def count_refusal(self, op: str, error: BaseException) -> None:
        """`refuse`, as a call of its own."""
        if not self.ended:
            self.turn.take(op, self.refuse, op, error)

    # Started calls.

    def start(self, op: str, calls: Callable[[], T], modes: ThreadState | None = None) -> Work[T]:
        """The calls keep their place in the order, and run under the caller's `modes`."""
        if self.ended:
            raise CommError(self.ended)
        finish = modes.finish if modes and type(modes).finish is not ThreadState.finish else None
        work: Work[T] = Work(op, self, partial(modes.run, calls) if modes else calls, finish)
        try:
            if self.turn.is_mine:  # later calls in this turn would not wait for the backlog
                self._run(work)
                return work
            self.backlog.append(work)
            self._unannounced.append(work)
            if not self._has_rung:
                self._has_rung = True  # first, or two threads would each make a worker
                self._ring()
            return work
        except BaseException as error:
            self._has_rung = False
            self.abandon(op, error)
            raise

    def abandon(self, op: str, error: BaseException) -> None:
        """After an interrupt the program cannot know whether a call has started."""
        abandon(self.monitor, op, error)
        self.unseen.note_seen()

    def make(self, op: str, calls: Callable[[], T]) -> Work[T]:
        """For calls that cannot be put off. A bad argument raises, and a failure is kept."""
        return self.turn.take_settled(op, self._made, op, calls)

    def _made(self, op: str, calls: Callable[[], T]) -> Work[T]:
        work: Work[T] = Work(op, self)
        try:
            work._ending = work.standing_open(calls) if op == "recv" else calls(), None
        except CommError as error:
            reraise_interrupt(error)
            work._end(None, error)
        return work

    def start_on_device(
        self,
        op: str,
        calls: Callable[[], T],
        framework: Framework,
        device: Device,
        operands: Sequence[Any],
        after: Any = None,
    ) -> Work[T]:
        """With the turn."""
        if (side := self._side_streams.get((framework, device))) is None:
            if (streams := framework.streams(device)) is None:
                return self._made(op, calls)
            side = SideStream(framework, device, streams, not self.peers)
            side = self._side_streams.setdefault((framework, device), side)
            if self.new_starter and streams._calls:
                native = StreamCalls(*streams._calls)
                self.starter = self.new_starter(side, native, self._to_work, self._to_failed_work)
        work, place = side.start(partial(self._made, op, calls), operands, after)
        work._place = place.mark()
        return work

    def _to_work(self, op: Op, result: T, place: Place) -> Work[T]:
        work: Work[T] = Work(op.name, self)
        work._ending, work._place = (result, None), place
        return work

    def _to_failed_work(self, op: Op, error: BaseException) -> Work[Any] | None:
        if not isinstance(error, CommError) or is_interrupt(error):
            return None
        abandon(self.monitor, op.name, error)
        (work := Work[Any](op.name, self))._end(None, error)
        return work

    def expect(self) -> Callable[[], object]:
        """Says that someone now waits for the backlog. Returns the function that takes it back."""
        self._expected[waiter := object()] = time.monotonic()
        return partial(self._expected.pop, waiter, None)

    def note_poll(self) -> None:
        """Someone has asked whether a started call is done, or is waiting for its outcome."""
        self._polled_at = time.monotonic()

    def finish(self, work: Work[Any]) -> None:
        """Returns when the work has ended, and runs the backlog so far if no other thread does."""
        while work._ending is None:
            try:
                self.turn.take_if_free(work.name, self._run_until, work)
            except CommError as error:  # the group has closed, or this is a signal handler's wait
                reraise_interrupt(error)
                if self.turn.is_mine:
                    raise
                work._end(None, error)
            if work._ending is None:
                work.outcome.wait(_RETRY_SECONDS)

    def finish_all(self) -> None:
        for work in tuple(self.backlog)[-1:]:
            self.finish(work)

    # Ending.

    def end(self, reason: str) -> None:
        """Refuses further calls."""
        self.ended = reason
        self.turn.end(CommError, reason)

    def close(self) -> None:
        """Ends the thread. The device must have finished."""
        self._side_streams.clear()
        self.starter = None  # it refers back, in a cycle that no collector sees
        if self._worker:
            self._bell.put(False)
            self._worker.close(_THREAD_EXIT_SECONDS)

    def _before_direct_call(self, op: object) -> None:
        while self.backlog:
            self._run_first()
        if error := self.unseen.take():
            name = str(getattr(op, "name", op))
            if name not in _UNCOUNTED:
                self.refuse(name, error)
            raise error

    def _run_until(self, last: Work[Any]) -> None:
        while self.backlog and last._ending is None:
            self._run_first()

    def _run_first(self) -> None:
        work = self.backlog[0]
        self._run(work)
        if work._ending is None:  # an interrupt has ended an earlier attempt, and failed the group
            work._end(None, self.monitor.failure() or CommError(f"{work.name} was abandoned"))
        self.backlog.popleft()

    def _run(self, work: Work[Any]) -> None:
        calls, work._calls = work._calls, None
        if calls is None:
            return
        try:
            work._end(self.turn.take_settled(work.name, calls), None)
        except BaseException as error:
            reraise_interrupt(error)
            work._end(None, error)

    def _ring(self) -> None:
        if self._worker is None:
            self._worker = Worker()
            self._worker.submit(self._serve)
        self._bell.put(True)

    def _serve(self) -> None:
        while self._bell.get():
            if self._grace_seconds:
                time.sleep(self._grace_seconds)
            self._has_rung = False  # first, so that a call that is added from now on is not missed
            for _ in range(len(self._unannounced)):
                self._attend(self._unannounced.popleft())

    def _attend(self, work: Work[Any]) -> None:
        with bystanders.in_background(self._is_awaited):
            self.finish(work)
        work._announce()

    def _is_awaited(self) -> bool:
        is_polled = time.monotonic() - self._polled_at < _POLLING_SECONDS
        return bool(self._expected) or is_polled or self.turn.is_wanted
