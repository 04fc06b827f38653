"""The one object behind a Group. Every call goes through its steps."""

from __future__ import annotations

import contextlib
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from .._contracts.errors import CommError, CommTimeoutError, blamed_cause
from .._contracts.framework import Framework
from .._contracts.spec import CPU, Device
from .._discovery.host_sockets import HostSockets
from .._discovery.placement import Placement
from .._health.history import signature
from .._planning.plan_cache import PlanCache
from .._planning.planner import Planner
from .._queue.lanes import Lanes
from .._queue.queue import Queue
from .._queue.unseen import UnseenErrors
from .._queue.work import Work
from .._system.clock import wait_until
from .._system.interrupts import ignoring, note_handlers, unwinding
from .._system.log import log
from .._system.native import FastPath, Starter, Turn
from .._transport.peers import Peers
from . import lifetime

T = TypeVar("T")

#: What calls under way get to end by themselves, when an exception closes their group.
_HURRIED_SECONDS = 1.0
#: Unless configured otherwise, a started op leaves the other SMs to the work that it overlaps.
_STARTED_SMS = 20


class CallOwner:
    """Holds a group's queues, plans, monitor and planner, and ends them."""

    def __init__(
        self, key: str, placement: Placement | None, sockets: HostSockets, planner: Planner
    ) -> None:
        #: Random, and known to the ranks alone. Groups within this one derive their keys from it.
        self.key = key
        #: None if the group needs no network.
        self.placement = placement
        self.monitor, self.planner = monitor, _ = planner.monitor, planner
        self.rank, self.size = monitor.rank, monitor.size
        #: Why the group takes no more calls.
        self.ended: str | None = None
        self.plans, self._unseen = PlanCache(), UnseenErrors(monitor)
        self.queue, self.lanes = Queue(monitor, self._unseen, {}), Lanes(monitor, self._unseen)
        self._turn: Turn = self.queue.turn
        self.fast_path = FastPath(self._turn, monitor.rejection)
        self.queue.new_starter = partial(Starter, self.fast_path, self.planner.peers, _STARTED_SMS)
        #: By op: its calls so far, and their bytes. The fast path adds to them in place.
        self.totals: dict[str, array[int]] = defaultdict(partial(array, "Q", (0, 0)))
        #: As configured.
        self.max_sms: int | None = None
        self._call_log, self._wire = monitor.call_log, planner.peers.wire
        #: `monitor.calls`, for a thread that has the turn and is in haste.
        self.count_calls = partial(self._call_log.calls, monitor.shared_file.pages[self.rank])
        self._sockets = [sockets]
        #: The device that the group serves, by device type.
        self._devices: dict[str, Device] = {}
        self._pairs: dict[int, Planner] = {}
        self._pairing = threading.RLock()
        self._is_inherited = False
        note_handlers()
        lifetime.opened(self)

    # The ways to take a turn.

    def call(self, op: str, step: Callable[..., T], *args: Any) -> T:
        """Runs `step(*args)` as one call, after those that were made or started before it."""
        return self._turn.take(op, step, *args)

    def together(
        self, op: str, calls: Callable[[], T], origin: int = 0, max_sms: int | None = None
    ) -> T:
        """Runs a function that makes calls, with no other thread's call in between.

        `origin` is the number of the call whose backward pass they are.
        """
        if origin:
            return self._turn.take_settled(op, self._in_backward_pass, origin, calls)  # type: ignore[no-any-return]
        if max_sms:
            return self._turn.take_settled(op, self._within_sms, max_sms, calls)  # type: ignore[no-any-return]
        return self._turn.take_settled(op, calls)

    def start_on_device(
        self,
        op: str,
        calls: Callable[[], T],
        framework: Framework,
        device: Device,
        operands: Sequence[Any],
        max_sms: int | None = None,
        after: Any = None,
    ) -> Work[T]:
        """Like `together`, on the group's own stream. `operands` are all that the calls touch."""
        start, bound = self.queue.start_on_device, max_sms or self.max_sms or _STARTED_SMS
        arguments = op, calls, framework, device, operands, after
        return self._turn.take_settled(op, self._within_sms, bound, start, *arguments)

    def collective(self, op: str, check: Callable[[], str], work: Callable[[], T]) -> T:
        """A whole call without tensors. `check` gives the arguments that ranks must agree on."""

        def step() -> T:
            self.queue.enter(*signature(f"{op}({self.queue.checked(op, check)})"))
            self.totals[op][0] += 1
            return work()

        return self.call(op, step)

    def settle(self) -> None:
        """No peer waits for more from this call, so an ordinary exception now spares the group."""
        self._turn.settle()

    # What calls ask for.

    def require_open(self) -> None:
        if self.ended:
            raise CommError(self.ended)

    def counts(self) -> dict[str, tuple[int, int]]:
        """By op: the calls so far, and the bytes of their inputs. For any thread."""
        return {op: (calls, nbytes) for op, (calls, nbytes) in [*self.totals.items()] if calls}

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
        return [*filter(None, (self.planner, self.planner.on_host)), *self._pairs.values()]

    # Settings.

    def apply_settings(self, timeout: float | None, deterministic: bool) -> None:
        """Not collective. None and False keep what is set."""
        if timeout is not None:
            self.monitor.timeout = timeout
            for sockets in self._sockets:
                sockets.timeout = timeout
        if deterministic and not (self.ended or self.planner.deterministic):
            # As a call, so that on every rank it follows the same started ones.
            self.together("adopt", self._become_deterministic)

    def configure(
        self, backends: list[str] | None, max_sms: int | None, threads: int | None
    ) -> None:
        """Collective. None keeps what is set."""
        if backends is not None:
            self.synchronize()  # two backends know nothing of each other's queued work
            self.planner = self.planner.configured(backends)
            self._pairs = {peer: pair.configured(backends) for peer, pair in self._pairs.items()}
            self.planner.connect_all(CPU)
        self.max_sms = max_sms or self.max_sms
        for peers in (planner.peers for planner in self.planners()):
            peers.max_sms, peers.threads = self.max_sms, threads or peers.threads
        if backends is not None or threads:
            self.forget_plans()

    def forget_plans(self) -> None:
        self.plans = PlanCache()  # a `start` on another thread may yet add to the old one
        self.fast_path.clear()

    # Checking and ending.

    def check(self) -> None:
        """Waits for started calls and device work, and raises the group's error, if any."""
        self.together("check", self._check)

    def synchronize(self) -> None:
        for planner in self.planners():
            planner.synchronize()

    def abort(self, reason: str) -> None:
        if not self._is_inherited:
            self.monitor.look_if_open(
                partial(self.monitor.abort, reason, blamed_cause(unwinding()))
            )
            self._unseen.note_seen()

    def close(self) -> None:
        """Delivers what was started, unless an exception is under way. Raises an unseen error."""
        if self._is_inherited:
            return
        if self.is_in_call():
            # A signal handler has interrupted a call, which still uses the group's memory.
            return self.abort("closed the group during a call")
        is_hurried = unwinding() is not None
        if cause := blamed_cause(unwinding()):
            self.monitor.look_if_open(partial(self.monitor.pass_on_blame, cause))
        if not is_hurried:
            self._finish_started()
        elif not wait_until(lambda: not self.has_started_calls(), _HURRIED_SECONDS):
            self.abort("left started calls unfinished after an exception")
        errors: list[BaseException | None] = []
        self._hold(self.queue, is_hurried, lambda: errors.append(self._close(is_hurried)))
        for queue in (self.queue, *self.lanes.each()):
            queue.close()
        for error in filter(None, errors):
            if not is_hurried:
                raise error
            log.error("a started call had failed: %r", error)  # raising it would hide the other

    def is_in_call(self) -> bool:
        """Whether this thread is."""
        return self._turn.is_mine or any(lane.turn.is_mine for lane in self.lanes.each())

    def has_started_calls(self) -> bool:
        """Whether any is unfinished that a peer needs."""
        return any(queue.backlog for queue in (self.queue, *self.lanes.each("send")))

    def disown(self) -> None:
        """In a forked child, where the parent's turn may be held for ever."""
        self._is_inherited = True
        self._end("the group belongs to the process that this one was forked from")
        self.forget_plans()
        for sockets in self._sockets:
            sockets.close()

    def _become_deterministic(self) -> None:
        self.planner.deterministic = True
        self.forget_plans()

    def _finish_started(self) -> None:
        for queue in (self.queue, *self.lanes.each("send")):
            queue.finish_all()

    def _hold(self, queue: Queue, is_hurried: bool, step: Callable[[], object]) -> bool:
        """Runs the step once no other thread is in a call. False if the exit could not wait.

        A daemon thread's call is ended first. Left in a native wait, it would crash the exit.
        """
        if is_hurried or lifetime.is_exiting:
            if queue.turn.hold(step, _HURRIED_SECONDS):
                return True
            self.abort(f"{'exited' if lifetime.is_exiting else 'closed the group'} during a call")
        return queue.turn.hold(step, _HURRIED_SECONDS if lifetime.is_exiting else -1)

    def _within_sms(self, max_sms: int, calls: Callable[..., T], *args: Any) -> T:
        """Lowers the bound for some calls of this rank alone."""
        planner = self.planner
        peers, near = planner.peers, (planner.on_host or planner).peers
        outer = peers.max_sms
        try:
            peers.max_sms = near.max_sms = outer if outer and outer < max_sms else max_sms
            return calls(*args)
        finally:
            peers.max_sms = near.max_sms = outer

    def _in_backward_pass(self, origin: int, calls: Callable[[], T]) -> T:
        outer, self._call_log.origin = self._call_log.origin, origin
        try:
            return calls()
        finally:
            self._call_log.origin = outer

    def _pair_peers(self, peer: int) -> Peers:
        ranks, monitor = sorted((self.rank, peer)), self.monitor
        if peer not in monitor.shared_file.pages:
            return Peers(None, monitor, ranks, self._wire)
        key, rank = f"{self.key}/{ranks}", ranks.index(self.rank)
        sockets = HostSockets(key, rank, ranks, monitor.timeout, monitor.set_up_poll())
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
        self.queue.end(reason)
        self.lanes.end(reason)

    def _close(self, is_hurried: bool) -> BaseException | None:
        """With the turn. Returns the error of a started call that the program has not seen."""
        if self.ended:
            return None
        self._finish_started()
        if not is_hurried:
            self.lanes.receive_what_has_come()
        elif self._has_device_work_for_late_ranks():
            self.abort("left calls unfinished after an exception")
        sends = self.lanes.each("send") if is_hurried or lifetime.is_exiting else []
        if not all(self._hold(lane, is_hurried, bool) for lane in sends):
            return None
        self._end(reason := "the group is closed")
        unseen = self._unseen.take_last()
        lifetime.closed(self)
        self.lanes.drain(CommError(reason))
        self.forget_plans()
        with contextlib.ExitStack() as steps:
            for sockets in self._sockets:
                steps.callback(sockets.close)
            for planner in self.planners():
                planner.peers.is_closing = True
                steps.callback(planner.close)
            failure = self.monitor.failure()  # aborts device work if there is one
            if self._wire:  # after the monitor has said that this is no crash
                steps.callback(self._wire._close, isinstance(failure, CommTimeoutError))
            steps.callback(self.monitor.close)
            with ignoring(CommError):
                self.synchronize()
                if self._wire:
                    self._wire._flush()
        return unseen

    def _has_device_work_for_late_ranks(self) -> bool:
        history = self.monitor.history
        ranks = [*history.near, *self.monitor.watched]
        on_device = any(each.asynchronous for each, _ in self.planner.connections.values())
        return on_device and not wait_until(lambda: not history.behind(ranks), _HURRIED_SECONDS)
