"""Pairs messages with receives by source and tag, however many wait, in constant time."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")
#: A source, or None for any, and a tag.
Address = tuple[int | None, int]


class Waiting(Generic[T]):
    """Receives that wait for their messages, or messages for their receives."""

    def __init__(self) -> None:
        #: How many wait, by source.
        self.counts: Counter[int | None] = Counter()
        self._rows: dict[Address, deque[tuple[int, T]]] = {}
        self._numbers = itertools.count()

    def add(self, address: Address, item: T) -> None:
        self._rows.setdefault(address, deque()).append((next(self._numbers), item))
        self.counts[address[0]] += 1

    def take(self, addresses: Iterable[Address]) -> T | None:
        """The oldest at any of the addresses."""
        if not (found := [address for address in addresses if address in self._rows]):
            return None
        address = min(found, key=lambda each: self._rows[each][0][0])
        _, item = self._rows[address].popleft()
        self._note_removal(address)
        return item

    def remove(self, address: Address, item: T) -> bool:
        for entry in self._rows.get(address, ()):
            if entry[1] is item:
                self._rows[address].remove(entry)
                self._note_removal(address)
                return True
        return False

    def take_all(self, sources: Iterable[int | None]) -> list[T]:
        sources = set(sources)
        rows = [self._rows.pop(address) for address in [*self._rows] if address[0] in sources]
        for source in sources:
            del self.counts[source]
        return [item for row in rows for _, item in row]

    def _note_removal(self, address: Address) -> None:
        self.counts[address[0]] -= 1
        if not self._rows[address]:
            del self._rows[address]
