"""The calls that each rank has made: from the call log on this host, else as last heard."""

from __future__ import annotations

from collections.abc import Iterable

from .._native import CallLog
from .heartbeats import Heartbeats, Status

NO_RECORD = "none on record"
_RECENT_CALLS = 3


class History:
    def __init__(self, rank: int, call_log: CallLog, pages: dict[int, int]) -> None:
        self._rank, self._call_log, self._pages = rank, call_log, pages
        self.heartbeats: Heartbeats | None = None

    def calls(self, rank: int) -> int:
        if self.heartbeats and rank not in self._pages:
            return self.heartbeats.status(rank).calls
        return self._call_log.calls(self._pages[rank])

    def recent(self, rank: int) -> range:
        last = self.calls(rank)
        return range(max(1, last - _RECENT_CALLS + 1), last + 1)

    def has_closed(self, rank: int) -> bool:
        if self.heartbeats and rank not in self._pages:
            return self.heartbeats.status(rank).closed
        return self._call_log.closed(self._pages[rank])

    def behind(self, ranks: Iterable[int]) -> list[int]:
        mine = self.calls(self._rank)
        return [rank for rank in ranks if self.calls(rank) < mine]

    def entry(self, rank: int, number: int) -> str:
        if self.heartbeats and rank not in self._pages:
            status = self.heartbeats.status(rank)
            texts = dict(enumerate(status.recent, status.calls - len(status.recent) + 1))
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

    def status(self) -> Status:
        left = self.has_closed(self._rank)  # first, so that the count is final if it has
        numbers = self.recent(self._rank)
        texts = [self.entry(self._rank, number) for number in numbers]
        return Status(numbers.stop - 1, texts, left)

    def silence(self, rank: int) -> float:
        if not self.heartbeats or self.heartbeats.orphaned or self.has_closed(rank):
            return 0
        return self.heartbeats.age(rank)
