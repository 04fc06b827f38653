"""Follows the chain of waits, through groups that this rank is not in, to the ranks at its root.

A process that is kept waiting leaves a note in each of its groups, which lists the paths from it to
the roots. It works those out from the notes of the ranks that it waits for, so a root's name
spreads a step at a time. A rank without a note is a root.

A rank that exits or stalls after an error is not a root either, for two timeouts or until its next
call or message on the group.
"""

from __future__ import annotations

import functools
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from .._contracts.errors import CommError, CommTimeoutError, MismatchError
from .bystanders import is_side_thread, is_unawaited
from .history import NO_RECORD, History, Note
from .shared_file import SharedFile, Slot

#: A wait leaves a note once it is so long, and renews it so often.
_NOTE_SECONDS = 0.1
#: An older note is from a wait that has ended, or from a process that has been stopped in one.
_FRESH_SECONDS = 1.0
_MAX_HOPS = 100  # of all paths in a note, which must fit its slot
_MAX_CALL_CHARACTERS = 120
_MAX_ROOTS_SHOWN = 4


class Process(NamedTuple):
    job_rank: int
    host: str
    pid: int
    #: Containers may share a host's name and a pid, and without a launcher `job_rank` is a group's.
    token: str

    @classmethod
    def this(cls, job_rank: int) -> Process:
        return cls(job_rank, socket.gethostname(), os.getpid(), _token(os.getpid()))


@functools.cache
def _token(pid: int) -> str:
    return secrets.token_hex(6)


#: A late rank has let a timeout pass. Those in a deadlock go on once it has ended.
State = Literal["late", "deadlocked", "failed"]


class Path(NamedTuple):
    """Each process waits for the next."""

    hops: list[Process]
    #: The latest call of the last, in the group in which it is awaited.
    call: str
    state: State


class Root(NamedTuple):
    process: Process
    call: str
    state: State


def roots_of(error: CommError) -> list[Root]:
    """Those of an error that has come from another rank are plain lists."""
    return [Root(Process(*process), *rest) for process, *rest in error._roots]


#: The chains of this process's open groups.
_open: dict[Chain, None] = {}
#: By thread: when it last left a note, and the paths that hold up the program.
_waits: dict[int, tuple[float, list[Path]]] = {}


def _forget_parents() -> None:
    _open.clear()
    _waits.clear()


os.register_at_fork(after_in_child=_forget_parents)


class Chain:
    """One group's part in it."""

    def __init__(self, history: History, shared_file: SharedFile) -> None:
        self._history, self._file = history, shared_file
        #: By rank. Empty until the ranks have met.
        self.processes: list[Process] = []
        self._by_token: dict[str, Process] = {}
        self._shows_failure = False

    def open(self) -> None:
        """From now on, this process's waits in other groups show in this one."""
        if len(self._file.in_process) == 1:  # ranks that are threads have only this group in common
            _open[self] = None

    def meet(self, processes: list[Process]) -> None:
        self.processes = processes
        if self in _open:
            self._by_token = {process.token: process for process in processes}
            for chain in [*_open]:
                chain._file.post(Slot.WAIT, None)  # this process has got over any failure

    def get_over_failure(self) -> None:
        """For a message. Peers see for themselves that a collective has followed the failure."""
        if self._shows_failure and not is_unawaited():
            self._shows_failure = False
            self._file.post(Slot.WAIT, None)

    def close(self) -> None:
        _open.pop(self, None)

    def note_wait(self, ranks: Sequence[int], waited: float, timeout: float) -> None:
        """For each tick of a wait."""
        if waited < _NOTE_SECONDS or is_unawaited():
            return
        thread, now = threading.get_ident(), time.monotonic()
        if now - _waits.get(thread, (0, []))[0] < _NOTE_SECONDS:
            return
        paths, is_shared = self._paths(ranks, timeout), self._speaks_for_process()
        _waits[thread] = now, [*paths] if is_shared else []
        for other, (then, found) in [*_waits.items()]:
            if now - then > 3 * _NOTE_SECONDS:
                _waits.pop(other, None)
            elif is_shared and other != thread:
                paths += found
        self._post(paths, is_final=False)

    def note_failure(self, roots: Iterable[Root]) -> None:
        """Whatever this process does or leaves undone next is these ranks' fault, not its own."""
        if self.processes and not is_unawaited():  # until they meet, the parent knows the roots
            self._post([Path([root.process], *root[1:]) for root in roots], is_final=True)

    def is_waiting(self, rank: int, timeout: float) -> bool:
        return _is_live(self._history.note(rank), timeout)

    def roots(self, ranks: Sequence[int], timeout: float, with_waits: bool = True) -> list[Root]:
        """Of the failures of these ranks, and with `with_waits` of their present waits."""
        # If the program does not await this call, a path that leads back here ends at its root.
        waiter = [] if is_unawaited() else [self.processes[self._history.rank]]
        roots, cycles = list[Root](), set[Process]()
        for hops, call, state in self._paths(ranks, timeout, with_waits):
            if hops[-1] in (earlier := [*waiter, *hops[:-1]]) and len(hops) > 1:
                cycles.update(earlier[earlier.index(hops[-1]) :])
            else:
                roots.append(Root(hops[-1], call, state))
        return sorted(roots or (Root(process, "", "deadlocked") for process in cycles))

    def blame(self, error: CommError, timeout: float, cause: CommError | None = None) -> None:
        """Gives an error its `job_ranks`, or those of its cause, and says where those are."""
        ranks = [rank for rank in error.ranks if 0 <= rank < len(self.processes)]
        if error._roots or not ranks:
            return
        if cause and cause._roots:
            roots = roots_of(cause)
        elif isinstance(error, MismatchError):
            roots = [Root(self.processes[rank], "", "failed") for rank in ranks]
        elif isinstance(error, CommTimeoutError):
            others = [rank for rank in ranks if rank != self._history.rank]
            roots = self.roots(others or ranks, timeout)
        else:  # a rank that has gone is lost, whomever it was waiting for
            roots = self.roots(ranks, timeout, with_waits=False)
        error.job_ranks, error._roots = sorted({root.process.job_rank for root in roots}), roots
        error.args = (_naming(roots, str(error)),)

    def _paths(self, ranks: Sequence[int], timeout: float, with_waits: bool = True) -> list[Path]:
        """One for each root."""
        history, me = self._history, self.processes[self._history.rank]
        found: dict[Process, Path] = {}
        for rank in ranks:
            process, note = self.processes[rank], history.note(rank)
            paths = note.paths if note else []
            told = [Path([*map(self._as_known_here, hops)], *rest) for hops, *rest in paths]
            if told and with_waits and _is_live(note, timeout):
                paths = [path._replace(hops=_up_to(me, [process, *path.hops])) for path in told]
            elif note and note.is_final and note.age < 2 * timeout:
                paths = told
            else:
                paths = []
            call = history.entry(rank, history.calls(rank))[:_MAX_CALL_CHARACTERS]
            for path in paths or [Path([process], call, "late" if with_waits else "failed")]:
                found.setdefault(path.hops[-1], path)
        return [*found.values()]

    def _as_known_here(self, fields: Sequence[Any]) -> Process:
        process = Process(*fields)
        return self._by_token.get(process.token, process)

    def _speaks_for_process(self) -> bool:
        """Whether this thread's notes belong in the other groups too."""
        return self in _open and not is_side_thread()

    def _post(self, paths: list[Path], is_final: bool) -> None:
        kept, room = [], _MAX_HOPS
        for path in paths:
            if room > 0:
                kept.append(path._replace(hops=path.hops[-room:]))
                room -= len(path.hops)
        for chain in [*_open] if self._speaks_for_process() else [self]:
            calls = chain._file.own_calls() if is_final else None
            chain._shows_failure = is_final
            chain._file.post(Slot.WAIT, [time.monotonic(), calls, kept])


def _is_live(note: Note | None, timeout: float) -> bool:
    return note is not None and not note.is_final and note.age < min(_FRESH_SECONDS, timeout / 2)


def _up_to(me: Process, hops: list[Process]) -> list[Process]:
    """A path that leads back here is a cycle, and what follows would go round it for ever."""
    return hops[: hops.index(me) + 1] if me in hops else hops


def _naming(roots: list[Root], message: str) -> str:
    def describe(root: Root) -> str:
        job_rank, host, pid, _ = root.process
        is_news = root.call and root.call != NO_RECORD and root.call not in message
        call = f", latest call {root.call}" if is_news else ""
        return f"job rank {job_rank} (pid {pid} on {host}{call})"

    names = ", ".join(map(describe, roots[:_MAX_ROOTS_SHOWN]))
    if more := roots[_MAX_ROOTS_SHOWN:]:
        names += f" and {len(more)} more"
    is_deadlock = all(root.state == "deadlocked" for root in roots)
    sentence = f"At the root: {names}{', which wait for each other' * is_deadlock}."
    headline, newline, rest = message.partition("\n")
    if headline.endswith(":"):
        return f"{message}\n{sentence}"
    return f"{headline.rstrip('.')}. {sentence}{newline}{rest}"
