"""A framework's allocator, as far as a backend needs it to let peers map tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple


class PoolSegment(NamedTuple):
    """One allocation that a pool has taken from the driver."""

    address: int
    nbytes: int
    #: The most bytes in one piece that a tensor on the current stream could get of it.
    largest_free: int


class MemoryPool(ABC):
    """A part of the framework's allocator whose segments serve nothing else while it lives."""

    #: What an allocation raises when the device is full.
    exhausted: type[Exception]

    @abstractmethod
    def allocating(self) -> AbstractContextManager[object]:
        """Inside it, this thread's tensors on the pool's device come from the pool."""

    @abstractmethod
    def segments(self) -> Sequence[PoolSegment]:
        """All that the pool has."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether the current stream is capturing a graph, whose tensors must come from its own."""
