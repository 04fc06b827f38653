"""The calls that each rank has made: from the call log on this host, else as last heard."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from .heartbeats import Heartbeats, Status
from .ledger import Ledger
from .shared_file import SharedFile, Slot

NO_RECORD = "none on record"
#: A message's direction is its op's place here.
MESSAGE_OPS = ("send", "recv")
_REFUSED_WITH = " refused with "
_RECENT_CALLS = 3
_MILESTONE_CALLS = 1024  # kEntries of call_log.h
_NOTE_SENT_SECONDS = 1.0


def signature(text: str) -> tuple[int, bytes]:
    """A call's fingerprint and text, as the call log takes them."""
    data = text.encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little"), data


def refusal_signature(op: str, error: BaseException) -> tuple[int, bytes]:
    """Refused calls agree with each other, whatever each was."""
    text = f"{op}{_REFUSED_WITH}{type(error).__name__}: {error}"
    return signature("refused")[0], text.encode(errors="replace")


class Note(NamedTuple):
    """Whom a rank waits for. See roots.py."""

    age: float
    #: That wait has ended with a failure, and the rank has made no call on this group since.
    is_final: bool
    paths: list[Any]


class History:
    def __init__(self, rank: int, shared_file: SharedFile) -> None:
        self.rank, self._file = rank, shared_file
        self._call_log, self._pages = shared_file.call_log, shared_file.pages
        self.heartbeats: Heartbeats | None = None
        self.ledger = Ledger(rank, shared_file)

    @property
    def near(self) -> list[int]:
        """The ranks on this host."""
        return [*self._pages]

    def calls(self, rank: int) -> int:
        if heard := self._heard_of(rank):
            return heard.calls
        return self._call_log.calls(self._pages[rank])

    def recent(self, rank: int) -> range:
        last = self.calls(rank)
        return range(max(1, last - _RECENT_CALLS + 1), last + 1)

    def has_closed(self, rank: int) -> bool:
        if heard := self._heard_of(rank):
            return heard.closed
        return self._call_log.closed(self._pages[rank])

    def partner(self, rank: int, op: str) -> int | None:
        """The peer of the send, or of the recv, that a rank is in."""
        direction = MESSAGE_OPS.index(op)
        if heard := self._heard_of(rank):
            peer = heard.partners[direction]
        else:
            peer = self._call_log.partner(self._pages[rank], direction)
        return None if peer < 0 else peer

    def behind(self, ranks: Iterable[int]) -> list[int]:
        mine = self.calls(self.rank)
        return [rank for rank in ranks if self.calls(rank) < mine]

    def entry(self, rank: int, number: int) -> str:
        if heard := self._heard_of(rank):
            texts = dict(enumerate(heard.recent, heard.calls - len(heard.recent) + 1))
            return texts.get(number, NO_RECORD)
        entry = self._call_log.entry(self._pages[rank], number)
        if entry is None:
            return NO_RECORD
        text, subject, origin = entry
        return (
            text.decode(errors="replace")
            + (f", handle from call {subject}" if subject else "")
            + (f", in the backward pass of call {origin}" if origin else "")
        )

    def latest_call(self) -> str:
        """This rank's, with the one before it if that was refused and so never left the host."""
        number = self.calls(self.rank)
        previous = self.entry(self.rank, number - 1) if number else NO_RECORD
        after = f", after {previous}" if _REFUSED_WITH in previous else ""
        return f"{self.entry(self.rank, number)} (call {number}{after})"

    def differs(self, rank: int, number: int) -> bool:
        """Whether a rank's call is known to be another than this rank's with that number."""
        calls = {self.entry(caller, number) for caller in (rank, self.rank)} - {NO_RECORD}
        return len(calls) > 1 and not all(_REFUSED_WITH in call for call in calls)

    def diverged_by(self, rank: int) -> int | None:
        """A number of calls after which a rank elsewhere is known to have made others than this."""
        for number, theirs in heard.digests if (heard := self._heard_of(rank)) else ():
            mine = self._call_log.digest(number) if number <= self.calls(self.rank) else 0
            if mine and theirs and mine != theirs:
                return number
        return None

    def note(self, rank: int) -> Note | None:
        if self.heartbeats and (heard := self._heard_of(rank)):
            told = heard.note and Note(*heard.note)
            return told._replace(age=told.age + self.heartbeats.overdue(rank)) if told else None
        if not (found := self._file.read(rank, Slot.WAIT)):
            return None
        written, calls, paths = found
        if calls not in (None, self.calls(rank)):
            return None
        return Note(time.monotonic() - written, calls is not None, paths)

    def status(self) -> Status:
        left = self.has_closed(self.rank)  # first, so that the count is final if it has
        numbers, page = self.recent(self.rank), self._pages[self.rank]
        texts = [self.entry(self.rank, number) for number in numbers]
        partners = [self._call_log.partner(page, direction) for direction in (0, 1)]
        note = self.note(self.rank)
        is_news = note and (note.is_final or note.age < _NOTE_SENT_SECONDS)
        calls = numbers.stop - 1
        digests = [(n, self._call_log.digest(n)) for n in (calls - calls % _MILESTONE_CALLS, calls)]
        ledger = self.ledger.statement(for_this_host=False)
        news = note if is_news else None
        return Status(calls, texts, partners, left, note=news, digests=digests, ledger=ledger)

    def silence(self, rank: int) -> float:
        if not self.heartbeats or self.heartbeats.orphaned or self.has_closed(rank):
            return 0
        return self.heartbeats.age(rank)

    def _heard_of(self, rank: int) -> Status | None:
        """None for a rank on this host."""
        return self.heartbeats.status(rank) if self.heartbeats and rank not in self._pages else None
