"""What a plugin provides so that a group can span hosts: another library's store and transport."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

#: A peer, by its place in the channel, and the bytes to send to it or to fill from it.
Message = tuple[int, memoryview]


class Rendezvous(NamedTuple):
    """Where the launcher, or the caller of `connect`, expects the ranks to meet."""

    #: "torch" or "paddle" for that framework's TCP store, or "mpi".
    kind: str
    rank: int
    size: int
    #: The store's address; empty for MPI.
    host: str
    port: int


class Channel(ABC):
    """Carries the messages of one group, in order for each lane and pair of ranks."""

    #: It cannot call `tick`, so unicomm makes its calls from a thread that can be abandoned.
    blocks = True

    @abstractmethod
    def transfer(
        self,
        lane: int,
        sends: Sequence[Message],
        recvs: Sequence[Message],
        tick: Callable[[], None],
    ) -> None:
        """Moves all the messages at once. One may be shorter than the buffer that it fills.

        `tick` is to be called every few milliseconds of a wait, and may raise. A broken connection
        raises PeerLostError.
        """

    def is_broken(self, peer: int) -> bool:
        """Whether the connection is known to have ended. Must not block."""
        return False

    @abstractmethod
    def close(self, stalled: bool) -> None:
        """`stalled` means that a rank may never answer again."""


class Network(ABC):
    """Reaches all the processes of a job. Any of its calls may block, and come from any thread."""

    #: The backend that runs on its channels.
    engine: str
    #: The store ends with this process, which therefore waits for the others at exit.
    holds_store = False

    @abstractmethod
    def post(self, key: str, value: bytes, readers: Sequence[int]) -> None:
        """Replaces a value, at least for those ranks. Raises ConnectionError if it cannot."""

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """The latest value, without waiting for one. Raises ConnectionError if it cannot."""

    @abstractmethod
    def channel(self, key: str, ranks: Sequence[int]) -> Channel:
        """Collective among `ranks`. No other channel has had this key."""

    def close(self) -> None:  # noqa: B027
        """Lets go of the store, and frees its port if this process holds it. Must not block."""
