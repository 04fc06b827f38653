"""Decides when a group has failed and why, and gives every rank the same answer."""

from __future__ import annotations

import fcntl
import hashlib
import json
import mmap
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from .._contracts import errors
from .._contracts.errors import (
    CommError,
    CommTimeoutError,
    MismatchError,
    PeerLostError,
    name_ranks,
)
from .._discovery.host_sockets import HostSockets
from .._discovery.placement import Placement
from .._native import CallLog
from .heartbeats import Heartbeats
from .history import NO_RECORD, History

_PATROL_SECONDS = 0.05
_MAX_RANKS_SHOWN = 8
_MAX_REPORT_CHARACTERS = 8000
# A rank that has noticed a failure may exit before its report has arrived.
_ROOT_CAUSE_SECONDS = 0.3
# A message from a rank on another host may arrive this long after the news that it has closed.
_IN_FLIGHT_SECONDS = 3.0
_QUIET_SECONDS = 0.6  # two missed heartbeats

#: What a wait for other hosts is part of. "close" waits for a buffered send.
Purpose = Literal["call", "recv", "send", "close"]


def signature(text: str) -> tuple[int, bytes]:
    """A call's fingerprint and text, as the call log takes them."""
    data = text.encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little"), data


# Refused calls agree with each other, whatever each was.
_REFUSED = signature("refused")[0]


class Monitor:
    """The call log covers the ranks on this host, and heartbeats any others."""

    def __init__(self, sockets: HostSockets, placement: Placement | None, key: str) -> None:
        self.rank, self.timeout = sockets.names[sockets.rank], sockets.timeout
        #: By rank: the first rank on its host.
        self.hosts = placement.hosts if placement else [0] * sockets.size
        self.size = len(self.hosts)
        #: By rank on this host: its page in the call log.
        self._pages = {rank: page for page, rank in enumerate(sockets.names)}
        self._call_log_bytes = CallLog.nbytes(sockets.size)
        self._file = sockets.share_file(self._call_log_bytes)
        try:
            self.call_log = CallLog(
                mmap.mmap(self._file, self._call_log_bytes), sockets.rank, sockets.size
            )
            # A rank is alive while it holds this lock. The kernel frees it however the process
            # ends, and a forked child does not inherit it.
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, sockets.rank)
            processes = sockets.gather([os.stat("/proc/self/ns/pid").st_ino, os.getpid()])
        except BaseException:
            os.close(self._file)
            raise
        #: The ranks that are threads of this process.
        self.in_process = {
            r for r, n in self._pages.items() if processes[n] == processes[sockets.rank]
        }
        #: Whether the connection to a rank on another host has ended.
        self.is_broken: Callable[[int], bool] = lambda rank: False
        #: The rank with which the job's store would end, if it is in this group.
        self.store_holder: int | None = None
        #: While set, it ends every wait for a peer, and the group does not fail.
        self.interruption: CommError | None = None
        self._history = history = History(self.rank, self.call_log, self._pages)
        self._heartbeats = placement and Heartbeats(
            key, self.rank, placement, history.status, self._latch
        )
        history.heartbeats = self._heartbeats
        #: Every rank is watched by one on the host before it.
        self._watched = _ring_neighbours(self.hosts, self.rank)
        self._refused: int | None = None
        self._faults: list[Callable[[], CommError | None]] = []
        self._aborts: list[Callable[[], None]] = []
        self._abort_lock = threading.Lock()
        self._closing, self._close_lock = threading.Event(), threading.Lock()
        self._watchdog: threading.Thread | None = None

    @property
    def calls(self) -> int:
        """The number of this rank's latest call."""
        return self.call_log.calls(self._pages[self.rank])

    def latest_call(self) -> str:
        number, entry = self.calls, self._history.entry
        before = f", after {entry(self.rank, number - 1)}" if self._refused == number - 1 else ""
        return f"{entry(self.rank, number)} (call {number}{before})"

    def enter(self, text: str) -> None:
        if not self.call_log.enter(*signature(text), 0):
            self.reject()

    def reject(self) -> NoReturn:
        raise self._rejection()

    def _rejection(self) -> CommError:
        """Why the call log did not take this rank's latest call."""
        if failure := self.failure():
            return failure
        dissenter = self.call_log.dissenter()
        ranks = [r for r, page in self._pages.items() if page == dissenter or r == self.rank]
        return self.fail(self._disagreement(ranks, self.calls))

    def _disagreement(self, ranks: list[int], number: int) -> MismatchError:
        calls = "".join(f"\n  rank {rank}: {self._history.entry(rank, number)}" for rank in ranks)
        return MismatchError(f"ranks disagree on call {number}:{calls}", ranks)

    def refuse(self, op: str, error: BaseException) -> None:
        """Counts a call that never started, so that no peer pairs its own with the next one."""
        text = f"{op} refused with {type(error).__name__}: {error}"
        if not self.call_log.enter(_REFUSED, text.encode(errors="replace"), 0):
            self._rejection()
        self._refused = self.calls

    def abandon(self, op: str, error: BaseException) -> None:
        """Fails the group after an error in the middle of a call, which peers may be waiting on."""
        if not isinstance(error, CommError):
            message = f"rank {self.rank} left {op} with {type(error).__name__}: {error}"
            error = PeerLostError(message[:1000], [self.rank])
        self.fail(error)

    def fail(self, error: CommError) -> CommError:
        """Fails the group. Returns the first failure that any rank reported: the root cause."""
        if error is self.interruption:
            return error
        kind, message, ranks = errors.encode(error)
        # The call log would cut a longer report in the middle of its JSON.
        while len(report := json.dumps([kind, message, ranks])) > _MAX_REPORT_CHARACTERS:
            message, ranks = message[: len(message) // 2], ranks[: max(256, len(ranks) // 2)]
        if self._heartbeats and self.call_log.failure() is None:
            self._heartbeats.announce(report.encode())
        self._latch(report.encode())
        return self.failure() or error

    def fail_if_open(self, error: CommError) -> None:
        """For a thread that does not hold the group's lock."""
        with self._close_lock:
            if not self._closing.is_set():
                self.fail(error)

    def failure(self) -> CommError | None:
        report = self.call_log.failure()
        if report is None:
            return None
        with self._abort_lock:
            while self._aborts:
                self._aborts.pop()()
        return errors.decode(*json.loads(report))

    def check(self) -> None:
        """Raises if the group or its queued device work has failed."""
        for fault in self._faults:
            if error := fault():
                raise self.fail(error) if error.ranks else self._root_cause(error)
        if failure := self.failure():
            raise failure

    def watch(self, missing: list[int], waited: float, gone_before: list[int]) -> list[int]:
        """One tick of a wait for the `missing` ranks. Returns those that have gone.

        A rank may do its part and exit between two looks. So it counts as lost only if it is
        still missing on the tick after the one that found it gone.
        """
        self._check_wait()
        self._raise_if_lost([rank for rank in missing if rank in gone_before])
        if waited > self.timeout:
            raise self.fail(self.timeout_error(missing))
        return [rank for rank in missing if self.is_gone(rank)]

    def watch_remote(self, peers: list[int], waited: float, purpose: Purpose) -> None:
        """One tick of a wait for some of `peers`, over a channel that reports a death itself."""
        heartbeats = self._heartbeats
        assert heartbeats
        self._check_wait()
        heartbeats.follow(peers)
        self._compare_with(peers)
        lost = [rank for rank in peers if heartbeats.status(rank).left]
        if purpose == "call":
            lost = self._history.behind(lost)
        elif purpose == "recv":  # a rank that holds buffered sends still shows life
            lost = [rank for rank in lost if heartbeats.age(rank) > _IN_FLIGHT_SECONDS]
        elif purpose == "send":
            lost = [rank for rank in lost if heartbeats.absence(rank) > _IN_FLIGHT_SECONDS]
        elif lost:
            raise self._loss(lost)  # it ends only this wait: the group has lost nothing
        self._raise_if_lost(lost)
        if waited > self.timeout:
            raise self.fail(self.timeout_error(peers))

    def connection_lost(self, ranks: list[int]) -> CommError:
        """Fails the group, with the root cause if that is known or soon will be."""
        deadline = time.monotonic() + _ROOT_CAUSE_SECONDS
        while self.failure() is None and time.monotonic() < deadline:
            if self._heartbeats:
                self._heartbeats.follow(ranks)
            time.sleep(_PATROL_SECONDS)
        return self.fail(self._loss(ranks))

    def barrier(self) -> None:
        """Among the ranks on this host."""
        ranks = [*self._pages]
        self.call_log.barrier(lambda pages, *more: self.watch([ranks[n] for n in pages], *more))

    def check_peers(self) -> None:
        """Raises if the group has failed, or if a rank has gone that queued work may need."""
        self.check()
        self._raise_if_lost(self._deserters())

    def timeout_error(self, waiting_for: list[int]) -> CommError:
        known, silent, notes = [*self._pages], [], []
        if self._heartbeats and self.failure() is None:
            if (found := self._heartbeats.silent()) is None:
                silent = [rank for rank in range(self.size) if rank not in self._pages]
                notes = [f"The host of rank {self.rank} cannot reach the job's store."]
            else:
                known, silent = [*range(self.size)], found
                notes = [f"Nothing is heard from {name_ranks(silent)}."] * bool(silent)
        late = sorted({*self._history.behind(known), *silent}) or waiting_for
        headline = f"{name_ranks(late)} did not arrive within {self.timeout:g} s."
        lines = [" ".join([headline, *notes, "Latest calls:"])]
        shown = [*dict.fromkeys([self.rank, *late, *known])][:_MAX_RANKS_SHOWN]
        for rank in sorted(shown):
            for number in self._history.recent(rank):
                lines.append(f"  rank {rank}, call {number}: {self._history.entry(rank, number)}")
        return CommTimeoutError("\n".join(lines), late)

    def is_gone(self, rank: int) -> bool:
        if rank not in self._pages:
            assert self._heartbeats
            self._heartbeats.follow([rank])
            quiet = self._heartbeats.age(rank) > _QUIET_SECONDS  # each probe costs memory
            return self._history.has_closed(rank) or (quiet and self.is_broken(rank))
        if self._history.has_closed(rank) or rank in self.in_process:
            return self._history.has_closed(rank)
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, self._pages[rank])
        except (BlockingIOError, PermissionError):
            return False
        return True

    def append(self, record: object) -> None:
        """Adds to a log that this host's ranks share, and that works after a failure too."""
        line = f"\n{json.dumps(record)}\n".encode()
        os.pwritev(self._file, [line], -1, os.RWF_APPEND)

    def appended(self) -> list[Any]:
        length = os.fstat(self._file).st_size - self._call_log_bytes
        text = os.pread(self._file, length, self._call_log_bytes)
        return [json.loads(line) for line in text.split(b"\n")[:-1] if line]

    def supervise(
        self, fault: Callable[[], CommError | None], abort: Callable[[], None] | None = None
    ) -> None:
        """Watches device work from a thread, as the user's may be blocked in the framework."""
        self._faults.append(fault)
        if abort:
            self._aborts.append(abort)
        if self._watchdog is None:
            self._watchdog = threading.Thread(target=self._patrol, name="unicomm", daemon=True)
            self._watchdog.start()

    def close(self) -> None:
        with self._close_lock:
            self._closing.set()
        if self._watchdog is not None:
            self._watchdog.join()
        if self._heartbeats:
            self._heartbeats.close()
        self.is_broken = lambda rank: False
        self._faults.clear()
        self._aborts.clear()
        call_log = self.call_log
        del self.call_log, self._history  # first, as the thread of a buffered send may still look
        call_log.close()
        os.close(self._file)

    def outlast(self, in_haste: bool) -> None:
        if self._heartbeats:
            self._heartbeats.outlast(self.timeout, in_haste)

    def _check_wait(self) -> None:
        self.check()
        if interruption := self.interruption:
            raise interruption

    def _patrol(self) -> None:
        progress: dict[int, int] = {}
        since = time.monotonic()
        try:
            while not self._closing.wait(_PATROL_SECONDS):
                self.check_peers()
                self._compare_with(self._watched)
                ranks = self._history.behind([*self._pages, *self._watched])
                behind = {rank: self._history.calls(rank) for rank in ranks}
                if not behind or behind != progress:
                    progress, since = behind, time.monotonic()
                elif time.monotonic() - since > self.timeout:
                    raise self.fail(self.timeout_error(list(behind)))
                if mute := [r for r in self._watched if self._history.silence(r) > self.timeout]:
                    raise self.fail(self.timeout_error(mute))
        except CommError:
            pass  # the call log has it, and the user's next call raises it

    def _deserters(self) -> list[int]:
        gone = [rank for rank in (*self._pages, *self._watched) if self.is_gone(rank)]
        behind = self._history.behind(gone)
        return [rank for rank in gone if rank in behind or not self._history.has_closed(rank)]

    def _root_cause(self, symptom: CommError) -> CommError:
        """Fails the group. A rank's death can break a backend's links before it shows here."""
        deadline = time.monotonic() + (
            _IN_FLIGHT_SECONDS if self._heartbeats else _ROOT_CAUSE_SECONDS
        )
        while self.failure() is None and time.monotonic() < deadline:
            self._raise_if_lost(self._deserters())
            time.sleep(_PATROL_SECONDS)
        return self.fail(symptom)

    def _latch(self, report: bytes) -> None:
        self.call_log.report(report)

    def _compare_with(self, ranks: list[int]) -> None:
        """Finds calls that differ between hosts after the fact, where they have caused a wait."""
        for number in self._history.recent(self.rank):
            for rank in ranks:
                texts = (self._history.entry(caller, number) for caller in (rank, self.rank))
                calls = set(texts) - {NO_RECORD}
                if len(calls) > 1 and not all(" refused with " in call for call in calls):
                    raise self.fail(self._disagreement(sorted((rank, self.rank)), number))

    def _raise_if_lost(self, lost: list[int]) -> None:
        unheard = [r for r in lost if r not in self._pages and not self._history.has_closed(r)]
        if unheard:  # its connection may have ended ahead of the news that it closed in good order
            time.sleep(_ROOT_CAUSE_SECONDS)
            lost = [r for r in lost if not self._history.has_closed(r) or self._history.behind([r])]
        if lost:
            raise self.fail(self._loss(lost))

    def _loss(self, lost: list[int]) -> PeerLostError:
        holder = self.store_holder
        if holder is not None and lost != [holder] and self._died_with_the_store(holder):
            lost = [holder]  # the others had no way to say that they left over it
        last = self._history.entry(lost[0], self._history.calls(lost[0]))
        known = "call" if lost[0] in self._pages else "call heard of"
        message = f"{name_ranks(lost)} exited or closed the group. Last {known}: {last}"
        return PeerLostError(message, lost)

    def _died_with_the_store(self, holder: int) -> bool:
        assert self._heartbeats
        return not self._history.has_closed(holder) and self._heartbeats.has_lost_store()


def _ring_neighbours(hosts: list[int], rank: int) -> list[int]:
    """This rank's share of the ranks on the next host."""
    order = sorted(set(hosts))
    following = order[(order.index(hosts[rank]) + 1) % len(order)]
    here, there = (
        [r for r, h in enumerate(hosts) if h == host] for host in (hosts[rank], following)
    )
    return [] if here == there else there[here.index(rank) :: len(here)]
