"""The one object behind a Group. Every call goes through its steps."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from .._contracts.arguments import named
from .._contracts.errors import CommError, CommTimeoutError, PeerLostError
from .._contracts.framework import Framework
from .._contracts.spec import CPU, Device
from .._discovery.host_sockets import HostSockets
from .._health.history import refusal_signature, signature
from .._health.monitor import Monitor
from .._planning.planner import Planner
from .._system.interrupts import ignoring, reraise_interrupt
from .._system.native import FastPath
from .._system.outcome import Outcome
from .._transport.peers import Peers
from . import lifetime
from .backlog import Backlog
from .forming import Formed
from .lanes import Lanes
from .plan_cache import PlanCache
from .side_stream import SideStreams
from .turns import new_turn
from .work import Work

T = TypeVar("T")

_CALL_EXIT_SECONDS = 1.0
#: Unless configured otherwise, a started op leaves the other SMs to the work that it overlaps.
_STARTED_SMS = 20


class CallOwner:
    """Holds a group's turn, plans, monitor and planner.

    A collective is `call(op, step)`, whose step does `checked(...)`, then `enter(...)`, then its
    work. The fast path does the same in native code. turns.py says what an exception does.
    """

    def __init__(self, formed: Formed) -> None:
        self.key, self.placement = formed.key, formed.placement
        self.monitor, self.planner = formed.monitor, formed.planner
        self.rank, self.size = self.monitor.rank, self.monitor.size
        #: Why the group takes no more calls.
        self.ended: str | None = None
        self.plans, self.lanes = PlanCache(), Lanes(self.monitor)
        self._turn = new_turn(self.monitor)
        self.fast_path = FastPath(self._turn, partial(_reject, self.monitor))
        self._backlog = Backlog(self._turn, self.monitor)
        self.side_streams = SideStreams()
        #: As configured.
        self.max_sms: int | None = None
        #: Used only as a lock that no interrupt can leave held.
        self._admission = new_turn(self.monitor)
        self._call_log, self._wire = self.monitor.call_log, formed.wire
        self._sockets = [formed.sockets]
        #: The device that the group serves, by device type.
        self._devices: dict[str, Device] = {}
        self._pairs: dict[int, Planner] = {}
        self._pairing = threading.RLock()
        self._is_inherited = False
        lifetime.opened(self)

    # The ways to take a turn.

    def call(self, op: str, step: Callable[..., T], *args: Any) -> T:
        """Runs `step(*args)` as one call, after those that were made or started before it."""
        return self._turn.take(op, step, *args)

    def together(self, op: str, calls: Callable[[], T], origin: int = 0) -> T:
        """Runs a function that makes calls, with no other thread's call in between.

        `origin` is the number of the call whose backward pass they are.
        """
        return self.call(op, lambda: self._run_together(calls, origin))

    def start(self, op: str, calls: Callable[[], T]) -> Outcome[T]:
        """Like `together`, but returns at once. The calls keep their place in the order."""
        self.require_open()
        return self._backlog.add(op, calls)

    def start_on_device(
        self,
        op: str,
        calls: Callable[[], T],
        framework: Framework,
        device: Device,
        operands: Sequence[Any],
    ) -> Work[T]:
        """Like `together`, on the group's own stream. `operands` are all that the calls touch."""

        def queue() -> Work[T]:
            self.settle()
            outer = self.planner.peers.max_sms
            try:
                self._tell_max_sms(self.max_sms or _STARTED_SMS)
                return self.side_streams.start(framework, device, calls, operands)
            finally:
                self._tell_max_sms(outer)

        return self.call(op, queue)

    def collective(self, op: str, check: Callable[[], str], work: Callable[[], T]) -> T:
        """A whole call without tensors. `check` gives the arguments that ranks must agree on."""

        def step() -> T:
            self.enter(*signature(f"{op}({self.checked(op, check)})"))
            return work()

        return self.call(op, step)

    def between_calls(self, step: Callable[[], object]) -> None:
        """Runs what is no call itself, while no other thread is in one."""
        self.require_open()

        def if_open() -> None:
            self.require_open()
            step()

        self._turn.hold(if_open)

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
        self.settle()

    def enter(self, fingerprint: int, text: bytes, subject: int = 0) -> None:
        """Counts the call and compares it with the peers'. Nothing may be sent before this."""
        if not self._call_log.enter(fingerprint, text, subject):
            _reject(self.monitor)

    def settle(self) -> None:
        """No peer waits for more from this call, so an ordinary exception now spares the group."""
        self._turn.settle()

    # What calls ask for.

    def require_open(self) -> None:
        if self.ended:
            raise CommError(self.ended)

    def count_refusal(self, op: str, error: BaseException) -> None:
        """`refuse`, as a call of its own."""
        if not self.ended:
            self.call(op, self.refuse, op, error)

    def admit_alone(self, admit: Callable[..., int], *args: Any) -> int:
        """Runs an `Op.admit` while no other thread is in one."""
        subject: list[int] = []
        if not self._admission.hold(lambda: subject.append(admit(*args)), self.monitor.timeout):
            # Its thread is in a signal handler, which waits for this call.
            stuck = CommError(f"rank {self.rank} made a call in the middle of start", [self.rank])
            raise self.monitor.fail_if_open(stuck)
        return subject[0]

    def require_device(self, name: str, device: Device) -> None:
        """A rank uses a group on one device of each type: the first that it names."""
        if (served := self._devices.setdefault(device.type, device)) != device:
            raise ValueError(f"{name} is on {device}, but this rank uses the group on {served}")

    def pair_planner(self, peer: int) -> Planner:
        """A planner for this rank and one other, which connects without the rest of the group."""
        with self._pairing:
            if peer not in self._pairs:
                peers, capabilities = self._pair_peers(peer), self.planner.capabilities
                peers.max_sms, peers.only_messages = self.max_sms, True
                self._pairs[peer] = Planner(peers, self.monitor, capabilities, False)
            return self._pairs[peer]

    def planners(self) -> list[Planner]:
        return [self.planner, *self._pairs.values()]

    def watcher(self, ranks: list[int]) -> Callable[[], None]:
        """A poll for the set-up among some ranks, which fails this group if one of them exits."""
        near, gone = self.on_this_host(ranks), list[int]()

        def poll() -> None:
            gone[:] = self.monitor.watch(near, 0, gone)

        return poll

    def on_this_host(self, ranks: list[int]) -> list[int]:
        hosts = self.monitor.hosts
        return [rank for rank in ranks if hosts[rank] == hosts[self.rank]]

    # Settings.

    def apply_settings(self, timeout: float | None, deterministic: bool) -> None:
        """Not collective. None and False keep what is set."""

        def apply() -> None:
            if timeout is not None:
                self.monitor.timeout = self._sockets[0].timeout = timeout
            if deterministic and not self.planner.deterministic:
                self.planner.deterministic = True
                self.forget_plans()

        if not self.ended and (timeout is not None or deterministic):
            self.between_calls(apply)

    def use_backends(self, backends: list[str]) -> None:
        """Collective."""
        self.synchronize()  # two backends know nothing of each other's queued work
        self.planner = self.planner.configured(backends)
        self._pairs = {peer: pair.configured(backends) for peer, pair in self._pairs.items()}
        self.forget_plans()
        self.planner.connect_all(CPU)

    def use_max_sms(self, max_sms: int) -> None:
        self.max_sms = max_sms
        self._tell_max_sms(max_sms)
        for pair in [*self._pairs.values()]:
            pair.peers.max_sms = max_sms

    def use_threads(self, threads: int) -> None:
        self.planner.peers.threads = threads
        if self.planner.on_host:
            self.planner.on_host.peers.threads = threads
        self.forget_plans()

    def within_sms(self, max_sms: int, calls: Callable[[], T]) -> T:
        """Lowers the bound for some calls of this rank alone. The thread must have the turn."""
        outer = self.planner.peers.max_sms
        try:
            self._tell_max_sms(min(max_sms, outer or max_sms))
            return calls()
        finally:
            self._tell_max_sms(outer)

    def forget_plans(self) -> None:
        self.plans.clear()
        self.fast_path.clear()
        for lane in self.lanes.each():
            lane.plans.clear()

    # Checking and ending.

    def check(self) -> None:
        """Waits for started calls and device work, and raises the group's error, if any."""
        self.together("check", self._check)

    def synchronize(self) -> None:
        for planner in self.planners():
            planner.synchronize()

    def abort(self, reason: str) -> None:
        if not self._is_inherited:
            self.monitor.fail_if_open(PeerLostError(f"rank {self.rank} {reason}", [self.rank]))

    def close(self) -> None:
        if self._is_inherited:
            return
        if self.is_in_call():
            # A signal handler has interrupted a call, which still uses the group's memory.
            self.abort("closed the group during a call")
        else:
            self._turn.hold(self._close)
            self._end_threads()

    def is_in_call(self) -> bool:
        """Whether this thread is."""
        return self._turn.is_mine or any(lane.turn.is_mine for lane in self.lanes.each())

    def close_at_exit(self) -> None:
        """Ends a daemon thread's call first. Left in a native wait, it would crash the exit."""

        def within_reach(step: Callable[[], object], hold: Callable[..., bool]) -> bool:
            if hold(step, 0):
                return True
            self.abort("exited during a call")
            return hold(step, _CALL_EXIT_SECONDS)

        def close_unless_sending() -> None:
            self.lanes.end("the process is exiting")
            sends = self.lanes.each("send")
            if all(within_reach(lambda: None, lane.turn.hold) for lane in sends):
                self._close()

        finishers = self._backlog.wait_until_empty, self.lanes.finish_started_sends
        if not all(finish(_CALL_EXIT_SECONDS) for finish in finishers):
            self.abort("exited during a call")
        within_reach(close_unless_sending, self._turn.hold)
        self._end_threads()

    def disown(self) -> None:
        """In a forked child, where the parent's turn may be held for ever."""
        self._is_inherited = True
        self._end("the group belongs to the process that this one was forked from")
        self.forget_plans()
        for sockets in self._sockets:
            sockets.close()

    def _end_threads(self) -> None:
        self._backlog.close()
        self.lanes.close()

    def _tell_max_sms(self, max_sms: int | None) -> None:
        self.planner.peers.max_sms = max_sms
        if self.planner.on_host:
            self.planner.on_host.peers.max_sms = max_sms

    def _run_together(self, calls: Callable[[], T], origin: int) -> T:
        self.settle()
        outer = self._call_log.origin
        self._call_log.origin = origin or outer
        try:
            return calls()
        finally:
            self._call_log.origin = outer

    def _pair_peers(self, peer: int) -> Peers:
        ranks, monitor = sorted((self.rank, peer)), self.monitor
        if not self.on_this_host([peer]):
            return Peers(None, monitor, ranks, self._wire)
        key, rank = f"{self.key}/{ranks}", ranks.index(self.rank)
        sockets = HostSockets(key, rank, ranks, monitor.timeout, self.watcher(ranks))
        self._sockets.append(sockets)
        return Peers(sockets, monitor, ranks)

    def _check(self) -> None:
        self.monitor.check()
        self.synchronize()
        if self._wire:
            self._wire._check()
        self.monitor.check()

    def _end(self, reason: str) -> None:
        self.ended = reason
        self._turn.end(CommError, reason)
        self.lanes.end(reason)

    def _close(self) -> None:
        if self.ended:
            return
        self.together("close", lambda: None)  # it runs the calls that have been started
        self.lanes.finish_started_sends()
        self._end(reason := "the group is closed")
        lifetime.closed(self)
        self.lanes.drain(CommError(reason))
        self.forget_plans()
        with contextlib.ExitStack() as steps:
            steps.callback(self.side_streams.close)
            for sockets in self._sockets:
                steps.callback(sockets.close)
            for planner in self.planners():
                steps.callback(planner.close)
            failure = self.monitor.failure()  # aborts device work if there is one
            if self._wire:  # after the monitor has said that this is no crash
                steps.callback(self._wire._close, isinstance(failure, CommTimeoutError))
            steps.callback(self.monitor.close)
            with ignoring(CommError):
                self.synchronize()
                if self._wire:
                    self._wire._flush()


def _reject(monitor: Monitor) -> NoReturn:
    raise monitor.rejection()
