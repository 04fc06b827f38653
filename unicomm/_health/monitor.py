"""Decides when a group has failed, and gives every rank the same cause."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable
from typing import Literal

from .._contracts import errors
from .._contracts.errors import CommError, PeerLostError
from .._discovery.host_sockets import HostSockets, Poll
from .._discovery.placement import Placement
from .._system.clock import awake_seconds, wait_until
from . import diagnosis
from .bystanders import is_unawaited
from .heartbeats import Heartbeats
from .history import History
from .roots import Chain, Process, roots_of
from .shared_file import SharedFile, Slot
from .stats import Waits
from .watchdog import Watchdog

_MAX_REPORT_CHARACTERS = 12_000
_MAX_ROOTS_REPORTED = 16
# A rank that has noticed a failure may exit before its report has arrived.
_ROOT_CAUSE_SECONDS = 0.3
# A message from a rank on another host may arrive this long after the news that it has closed.
_IN_FLIGHT_SECONDS = 3.0
_QUIET_SECONDS = 0.6  # two missed heartbeats

#: What a wait for other hosts is part of. "close" waits for a buffered send.
Purpose = Literal["call", "recv", "send", "close"]


class Monitor:
    """The call log covers the ranks on this host, and heartbeats any others."""

    def __init__(self, sockets: HostSockets, placement: Placement | None, key: str) -> None:
        self.rank, self.timeout = sockets.names[sockets.rank], sockets.timeout
        #: By rank: the first rank on its host.
        self.hosts = placement.hosts if placement else [0] * sockets.size
        self.size = len(self.hosts)
        #: This rank's share of those on the next host. Every rank is watched from one other host.
        self.watched = _ring_neighbours(self.hosts, self.rank)
        leaders = sorted(set(self.hosts))
        before = leaders[leaders.index(self.hosts[self.rank]) - 1]
        self._leader_before = [before] if self.rank in leaders and len(leaders) > 2 else []
        #: Whether the connection to a rank on another host has ended.
        self.is_broken: Callable[[int], bool] = lambda rank: False
        #: The rank with which the job's store would end, if it is in this group.
        self.store_holder: int | None = None
        #: While set, it ends every wait for a peer, and the group does not fail.
        self.cancellation: CommError | None = None
        self._faults: list[Callable[[], CommError | None]] = []
        self._aborts: list[Callable[[], None]] = []
        self._watchdog: Watchdog | None = None
        # Re-entrant, as a signal handler may fail the group while its thread is doing so.
        self._abort_lock, self._close_lock = threading.RLock(), threading.RLock()
        self._is_closing = False

        self.shared_file = SharedFile(sockets)
        self.call_log = self.shared_file.call_log
        self.history = History(self.rank, self.shared_file)
        self.chain = Chain(self.history, self.shared_file)
        self.waits = Waits(self.rank, self.size)
        self._has_noted_failure = False
        #: The time of the latest tick of a wait, and the ranks that it was missing.
        self._latest_wait = -math.inf, list[int]()
        #: Until the ranks know each other's processes, only a parent group can say who waits.
        self._parents_poll: Poll | None = sockets.poll
        self._heartbeats = self.history.heartbeats = placement and Heartbeats(
            key, self.rank, placement, self.history.status, self.call_log
        )

    @property
    def calls(self) -> int:
        """The number of this rank's latest call."""
        return self.history.calls(self.rank)

    def meet(self, processes: list[Process]) -> None:
        self.chain.meet(processes)
        self._parents_poll = None

    def fail(self, error: CommError) -> CommError:
        """Fails the group. Returns the first failure that any rank reported: the root cause."""
        if error is self.cancellation:
            return error
        report = as_report(self.blame(error))
        if self._heartbeats and self.call_log.failure() is None:
            self._heartbeats.announce(report)
        self.call_log.report(report)
        return self.failure() or error

    def blame(self, error: CommError) -> CommError:
        """Adds the ranks at the root to an error in this group's numbers."""
        self.chain.blame(error, self.timeout)
        return error

    def pass_on_blame(self, error: CommError) -> None:
        """Other ranks' errors will name its roots for what this process now leaves undone."""
        self.chain.note_failure(roots_of(self.blame(error)))

    def fail_if_open(self, error: CommError) -> CommError:
        """For a thread that does not have the group's turn, and so could meet `close`."""
        with self._close_lock:
            return error if self._is_closing else self.fail(error)

    def abort(self, reason: str, cause: CommError | None) -> None:
        """Fails the group with that very text, unless this rank's number is not the whole story."""
        error = PeerLostError(text := f"rank {self.rank} {reason}", [self.rank])
        self.chain.blame(error, self.timeout, cause)
        if error.job_ranks == error.ranks:
            error.args = (text,)
        self.fail_if_open(error)

    def look_if_open(self, look: Callable[[], object]) -> None:
        """Lets such a thread read the call log."""
        with self._close_lock:
            if not self._is_closing:
                look()

    def failure(self) -> CommError | None:
        """If there is one, device work has been told to stop by the time this returns."""
        report = self.call_log.failure()
        if report is None:
            return None
        with self._abort_lock:
            while self._aborts:
                self._aborts.pop()()
        failure = self.blame(errors.decode(*json.loads(report)))
        if not (self._has_noted_failure or is_unawaited()):  # the program may never hear of it
            self._has_noted_failure = True
            self.pass_on_blame(failure)
        return failure

    def rejection(self) -> CommError:
        """Why the call log did not take this rank's latest call. The group has then failed."""
        if failure := self.failure():
            return failure
        ranks = sorted({self.rank, self.history.near[self.call_log.dissenter()]})
        return self.fail(diagnosis.disagreement(self.history, ranks, self.calls))

    def check(self) -> None:
        """Raises if the group or its queued device work has failed."""
        for fault in self._faults:
            if error := fault():
                raise self.fail(error) if error.ranks else self._root_cause(error)
        if failure := self.failure():
            raise failure

    def check_peers(self) -> None:
        """Raises if the group has failed, or if a rank has gone that queued work may need."""
        self.check()
        self._raise_if_lost(self._deserters())

    def check_hosts(self) -> None:
        """Like `check_peers`, but also for a failure that no heartbeat has brought yet."""
        if self._heartbeats and self.call_log.failure() is None:
            self._heartbeats.announce(None)
        self.check_peers()

    def compare_with(self, ranks: list[int]) -> None:
        """Finds calls that differ between hosts after the fact."""
        for number in self.history.recent(self.rank):
            for rank in ranks:
                if self.history.differs(rank, number):
                    pair = sorted((rank, self.rank))
                    raise self.fail(diagnosis.disagreement(self.history, pair, number))
        for rank in ranks:
            if calls := self.history.diverged_by(rank):
                raise self.fail(diagnosis.divergence([rank, self.rank], calls))

    def compare_device_work(self) -> None:
        """For each round of the watchdog. Of two ranks only the one that is ahead can compare."""
        ledger, neighbours = self.history.ledger, self.watched + self._leader_before
        if self._heartbeats:
            self._heartbeats.follow(neighbours)
        self.compare_with(neighbours)
        ledger.publish()
        if error := ledger.disagreement(self._heartbeats):
            raise self.fail(error)

    def note_wait(self, missing: list[int], waited: float) -> None:
        """Lets errors in other groups look past this rank."""
        if self._parents_poll:
            return self._parents_poll(missing, waited)
        if self._heartbeats:
            self._heartbeats.follow(rank for rank in missing if rank not in self.shared_file.pages)
        if waited:
            self._latest_wait = time.monotonic(), missing
        self.chain.note_wait(missing, waited, self.timeout)

    def blame_lateness(self, error: CommError) -> None:
        """For another thread that gives up on a call. Without ranks, that is a collective."""
        when, missing = self._latest_wait
        is_current = time.monotonic() - when < _QUIET_SECONDS
        error.ranks = error.ranks or self.history.behind(self.history.near) or missing * is_current
        self.blame(error)

    def note_device_wait(self, missing: list[int], uncounted: float, only_absent: bool) -> None:
        self.note_wait(missing, math.inf)
        if uncounted:
            idle = [rank for rank in missing if not self.chain.is_waiting(rank, self.timeout)]
            suspects = idle or self.history.behind(missing) or ([] if only_absent else missing)
            for rank in suspects:
                self.waits.add(rank, uncounted / len(suspects))

    def watch(self, missing: list[int], waited: float, gone_before: list[int]) -> list[int]:
        """One tick of a wait for the `missing` ranks. Returns those that have gone.

        A rank may do its part and exit between two looks. So it counts as lost only if it is
        still missing on the tick after the one that found it gone.
        """
        self._check_wait()
        self._raise_if_lost([rank for rank in missing if rank in gone_before])
        self.note_wait(missing, waited := awake_seconds(waited))
        if waited > self.timeout:
            raise self.fail(self.timeout_error(missing))
        return [rank for rank in missing if self.is_gone(rank)]

    def set_up_poll(self) -> Poll:
        """For waits that have a timeout of their own, for ranks that may have no socket."""
        gone: list[int] = []

        def poll(missing: list[int], waited: float) -> None:
            gone[:] = self.watch(missing, 0, gone)
            self.note_wait(missing, awake_seconds(waited))

        return poll

    def watch_remote(self, peers: list[int], waited: float, purpose: Purpose) -> None:
        """One tick of a wait for some of `peers`, over a channel that reports a death itself."""
        heartbeats = self._heartbeats
        assert heartbeats
        self._check_wait()
        heartbeats.follow(peers)
        self.compare_with(peers)
        lost = [rank for rank in peers if heartbeats.status(rank).left]
        if purpose == "call":
            lost = self.history.behind(lost)
        elif purpose == "recv":  # a rank that holds buffered sends still shows life
            lost = [rank for rank in lost if heartbeats.age(rank) > _IN_FLIGHT_SECONDS]
        elif purpose == "send":
            lost = [rank for rank in lost if heartbeats.absence(rank) > _IN_FLIGHT_SECONDS]
        elif lost:
            raise self._loss(lost)  # it ends only this wait: the group has lost nothing
        self._raise_if_lost(lost)
        awaited = self._laggards(peers) if purpose == "call" else peers
        self.note_wait(awaited, waited := awake_seconds(waited))
        if waited > self.timeout:
            raise self.fail(self.timeout_error(peers))

    def connection_lost(self, ranks: list[int]) -> CommError:
        """Fails the group, with the root cause if that is known or soon will be."""

        def is_known() -> bool:
            if self._heartbeats:
                self._heartbeats.follow(ranks)
            return self.failure() is not None

        wait_until(is_known, _ROOT_CAUSE_SECONDS)
        return self.fail(self._loss(ranks))

    def barrier(self) -> tuple[int, float]:
        """Among the ranks on this host. Returns the last to arrive, and the seconds waited."""
        ranks = self.history.near
        page, seconds = self.call_log.barrier(
            lambda pages, *more: self.watch([ranks[n] for n in pages], *more)
        )
        return ranks[page], seconds

    def show_wait(self) -> None:
        """After a transfer between hosts, for the ranks of this host that meanwhile wait for it."""
        self.shared_file.post(Slot.DELAY, [self.calls, self.waits.take_longest()])

    def pass_on_wait(self) -> None:
        """As a call between hosts ends: a neighbour that was itself held up is not to blame."""
        rank, seconds = self.waits.take_longest()
        shown = rank in self.shared_file.pages and self.shared_file.read(rank, Slot.DELAY)
        if shown and shown[0] == self.calls:
            self.waits.add(rank, -seconds)
            self.waits.add(rank, seconds, shown[1])
            self.waits.take_longest()

    def timeout_error(self, waiting_for: list[int]) -> CommError:
        is_first = self.failure() is None
        if is_first and self._heartbeats and self.chain.processes:
            # Asking the hosts takes seconds, in which this rank would seem to have stopped waiting.
            self.chain.note_failure(self.chain.roots(self._laggards(waiting_for), self.timeout))
        return diagnosis.lateness(self.history, self.size, self.timeout, waiting_for, is_first)

    def is_gone(self, rank: int) -> bool:
        if rank in self.shared_file.pages:
            return self.history.has_closed(rank) or not self.shared_file.is_alive(rank)
        assert self._heartbeats
        self._heartbeats.follow([rank])
        quiet = self._heartbeats.age(rank) > _QUIET_SECONDS  # each probe costs memory
        return self.history.has_closed(rank) or (quiet and self.is_broken(rank))

    def supervise(
        self, fault: Callable[[], CommError | None], abort: Callable[[], None] | None = None
    ) -> None:
        """Has `fault` asked from now on, also by a thread, and `abort` called after a failure."""
        self._faults.append(fault)
        if abort:
            self._aborts.append(abort)
        if self._watchdog is None:
            self._watchdog = Watchdog(self)
            self._watchdog.start()

    def close(self) -> None:
        with self._close_lock:
            self._is_closing = True
        if self._watchdog is not None:
            self._watchdog.close()
            self._watchdog = None
        if self._heartbeats:
            self._heartbeats.close()
        self.is_broken = lambda rank: False
        self.history.ledger.publish()
        self.chain.close()
        self.waits.close()
        self._faults.clear()
        self._aborts.clear()
        del self.call_log, self.history  # first, as the thread of a buffered send may still look
        self.shared_file.close()

    def outlast(self, in_haste: bool) -> None:
        if self._heartbeats:
            self._heartbeats.outlast(self.timeout, in_haste)

    def _check_wait(self) -> None:
        self.check()
        if cancellation := self.cancellation:
            raise cancellation

    def _laggards(self, peers: list[int]) -> list[int]:
        """A transfer does not show which of its peers it still waits for."""
        history = self.history
        silent = [rank for rank in peers if history.silence(rank) > _QUIET_SECONDS]
        level = [rank for rank in peers if history.calls(rank) == self.calls]
        return history.behind(peers) or silent or level or peers

    def _deserters(self) -> list[int]:
        gone = [rank for rank in (*self.history.near, *self.watched) if self.is_gone(rank)]
        behind = self.history.behind(gone)
        return [rank for rank in gone if rank in behind or not self.history.has_closed(rank)]

    def _root_cause(self, symptom: CommError) -> CommError:
        """Fails the group. A rank's death can break a backend's links before it shows here."""
        patience = _IN_FLIGHT_SECONDS if self._heartbeats else _ROOT_CAUSE_SECONDS

        def is_known() -> bool:
            if self.failure() is None:
                self._raise_if_lost(self._deserters())
            return self.failure() is not None

        wait_until(is_known, patience)
        return self.fail(symptom)

    def _raise_if_lost(self, lost: list[int]) -> None:
        history = self.history
        if any(r not in self.shared_file.pages and not history.has_closed(r) for r in lost):
            # Its connection may have ended ahead of the news that it closed in good order.
            time.sleep(_ROOT_CAUSE_SECONDS)
            lost = [r for r in lost if not history.has_closed(r) or history.behind([r])]
        if lost:
            raise self.fail(self._loss(lost))

    def _loss(self, lost: list[int]) -> PeerLostError:
        holder = self.store_holder
        if holder is not None and lost != [holder] and self._died_with_the_store(holder):
            lost = [holder]  # the others had no way to say that they left over it
        return diagnosis.loss(self.history, lost)

    def _died_with_the_store(self, holder: int) -> bool:
        assert self._heartbeats
        return not self.history.has_closed(holder) and self._heartbeats.has_lost_store()


def as_report(error: CommError) -> bytes:
    """The form in which the call log and the heartbeats carry a failure."""
    kind, message, ranks, job_ranks, roots = errors.encode(error)
    roots = roots[:_MAX_ROOTS_REPORTED]
    # The call log would cut a longer report in the middle of its JSON.
    while (
        len(report := json.dumps([kind, message, ranks, job_ranks, roots])) > _MAX_REPORT_CHARACTERS
    ):
        message, roots = message[: len(message) // 2], roots[: max(1, len(roots) // 2)]
        ranks, job_ranks = (each[: max(256, len(each) // 2)] for each in (ranks, job_ranks))
    return report.encode()


def _ring_neighbours(hosts: list[int], rank: int) -> list[int]:
    """This rank's share of the ranks on the next host."""
    order = sorted(set(hosts))
    following = order[(order.index(hosts[rank]) + 1) % len(order)]
    here, there = (
        [r for r, h in enumerate(hosts) if h == host] for host in (hosts[rank], following)
    )
    return [] if here == there else there[here.index(rank) :: len(here)]
