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
from typing import NoReturn

from . import _errors
from ._errors import CommError, CommTimeoutError, MismatchError, PeerLostError, name_ranks
from ._link import Link
from ._native import Journal

_PATROL_SECONDS = 0.05
_RECENT_CALLS = 3
_MAX_RANKS_SHOWN = 8


def signature(text: str) -> tuple[int, bytes]:
    """A call's fingerprint and text, as the journal takes them."""
    data = text.encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little"), data


# Refused calls agree with each other, whatever each was.
_REFUSED = signature("refused")[0]


class Monitor:
    def __init__(self, link: Link) -> None:
        self.rank, self.size, self.timeout = link.rank, link.size, link.timeout
        nbytes = Journal.nbytes(self.size)
        self._file = link.share_file(nbytes)
        self.journal = Journal(mmap.mmap(self._file, nbytes), self.rank, self.size)
        # A rank is alive while it holds this lock. The kernel frees it however the process ends,
        # and a forked child does not inherit it.
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self.rank)
        processes = link.gather([os.stat("/proc/self/ns/pid").st_ino, os.getpid()])
        #: Whether each rank is a thread of this process.
        self.in_process = [process == processes[self.rank] for process in processes]
        self._faults: list[Callable[[], CommError | None]] = []
        self._aborts: list[Callable[[], None]] = []
        self._abort_lock = threading.Lock()
        self._closing = threading.Event()
        self._watchdog: threading.Thread | None = None

    def enter(self, text: str) -> None:
        if not self.journal.enter(*signature(text), 0):
            self.reject()

    def reject(self) -> NoReturn:
        raise self._rejection()

    def _rejection(self) -> CommError:
        """Why the journal did not take this rank's latest call."""
        if failure := self.failure():
            return failure
        number = self.journal.calls(self.rank)
        ranks = sorted({self.rank, self.journal.dissenter()} - {-1})
        calls = "".join(f"\n  rank {rank}: {self._entry(rank, number)}" for rank in ranks)
        return self.fail(MismatchError(f"ranks disagree on call {number}:{calls}", ranks))

    def refuse(self, op: str, error: BaseException) -> None:
        """Counts a call that never started, so that no peer pairs its own with the next one."""
        text = f"{op} refused with {type(error).__name__}: {error}"
        if not self.journal.enter(_REFUSED, text.encode(errors="replace"), 0):
            self._rejection()

    def abandon(self, op: str, error: BaseException) -> None:
        """Fails the group after an error in the middle of a call, which peers may be waiting on."""
        if not isinstance(error, CommError):
            message = f"rank {self.rank} left {op} with {type(error).__name__}: {error}"
            error = PeerLostError(message[:1000], [self.rank])
        self.fail(error)

    def fail(self, error: CommError) -> CommError:
        """Fails the group. Returns the first failure that any rank reported: the root cause."""
        self.journal.report(json.dumps(_errors.encode(error)).encode())
        return self.failure() or error

    def failure(self) -> CommError | None:
        report = self.journal.failure()
        if report is None:
            return None
        with self._abort_lock:
            while self._aborts:
                self._aborts.pop()()
        return _errors.decode(*json.loads(report))

    def check(self) -> None:
        """Raises if the group or its queued device work has failed."""
        for fault in self._faults:
            if error := fault():
                raise self.fail(error)
        if failure := self.failure():
            raise failure

    def watch(self, missing: list[int], waited: float, gone_before: list[int]) -> list[int]:
        """One tick of a wait for the `missing` ranks. Returns those that have gone.

        A rank may do its part and exit between two looks. So it counts as lost only if it is
        still missing on the tick after the one that found it gone.
        """
        self.check()
        self._raise_if_lost([rank for rank in missing if rank in gone_before])
        if waited > self.timeout:
            raise self.fail(self.timeout_error(missing))
        return [rank for rank in missing if self._is_gone(rank)]

    def barrier(self) -> None:
        self.journal.barrier(self.watch)

    def check_peers(self) -> None:
        """Raises if the group has failed, or if a rank has gone that queued work may need."""
        self.check()
        gone = [rank for rank in range(self.size) if self._is_gone(rank)]
        behind = self._behind()
        self._raise_if_lost([r for r in gone if r in behind or not self.journal.closed(r)])

    def timeout_error(self, waiting_for: list[int]) -> CommTimeoutError:
        late = self._behind() or waiting_for
        lines = [f"{name_ranks(late)} did not arrive within {self.timeout:g} s. Latest calls:"]
        for rank in sorted({self.rank, *late[:_MAX_RANKS_SHOWN]}):
            last = self.journal.calls(rank)
            for number in range(max(1, last - _RECENT_CALLS + 1), last + 1):
                lines.append(f"  rank {rank}, call {number}: {self._entry(rank, number)}")
        return CommTimeoutError("\n".join(lines), late)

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
        self._closing.set()
        if self._watchdog is not None:
            self._watchdog.join()
        self._faults.clear()
        self._aborts.clear()
        self.journal.close()
        os.close(self._file)
        del self.journal

    def _patrol(self) -> None:
        progress: dict[int, int] = {}
        since = time.monotonic()
        try:
            while not self._closing.wait(_PATROL_SECONDS):
                self.check_peers()
                behind = {rank: self.journal.calls(rank) for rank in self._behind()}
                if not behind or behind != progress:
                    progress, since = behind, time.monotonic()
                elif time.monotonic() - since > self.timeout:
                    raise self.fail(self.timeout_error(list(behind)))
        except CommError:
            pass  # the journal has it, and the user's next call raises it

    def _behind(self) -> list[int]:
        mine = self.journal.calls(self.rank)
        return [rank for rank in range(self.size) if self.journal.calls(rank) < mine]

    def _is_gone(self, rank: int) -> bool:
        if self.journal.closed(rank) or self.in_process[rank]:
            return self.journal.closed(rank)
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _raise_if_lost(self, lost: list[int]) -> None:
        if lost:
            last = self._entry(lost[0], self.journal.calls(lost[0]))
            message = f"{name_ranks(lost)} exited or closed the group. Last call: {last}"
            raise self.fail(PeerLostError(message, lost))

    def _entry(self, rank: int, number: int) -> str:
        entry = self.journal.entry(rank, number)
        if entry is None:
            return "none on record"
        text, subject, origin = entry
        return (
            text.decode(errors="replace")
            + (f", handle from call {subject}" if subject else "")
            + (f", in the backward pass of call {origin}" if origin else "")
        )
