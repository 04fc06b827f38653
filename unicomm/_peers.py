"""A group as a backend sees it."""

from __future__ import annotations

import mmap
from typing import Any

from ._errors import CommError, UnsupportedError
from ._link import Link
from ._monitor import Monitor


class Peers:
    """The ranks of a group, the means to set up a connection among them, and its health."""

    def __init__(self, link: Link, monitor: Monitor, members: list[int]) -> None:
        self.rank, self.size = link.rank, link.size
        #: Whether each rank is a thread of this process.
        self.in_process = [monitor.in_process[member] for member in members]
        self._link, self._monitor = link, monitor

    @property
    def timeout(self) -> float:
        return self._monitor.timeout

    def gather(self, value: Any) -> list[Any]:
        """Collective: every rank's JSON value."""
        return self._link.gather(value)

    def agree(self, objection: str | None) -> None:
        """Collective: raises UnsupportedError on every rank if any rank has an objection."""
        for rank, reason in enumerate(self.gather(objection)):
            if reason is not None:
                raise UnsupportedError(f"{reason} (rank {rank})", [rank])

    def share_memory(self, nbytes: int) -> mmap.mmap:
        """Collective: zeroed memory that all ranks map and that outlives none of them."""
        return self._link.share_memory(nbytes)

    def watch(self, missing: list[int], waited: float, previous: list[int]) -> list[int]:
        """Call this every few milliseconds of a wait; it raises when the wait must end.

        `previous` is its result on the wait's previous tick, at first an empty list.
        """
        return self._monitor.watch(missing, waited, previous)

    def check(self) -> None:
        """Raises if the group has failed or has lost a rank."""
        self._monitor.check_peers()

    def timeout_error(self, waiting_for: list[int]) -> CommError:
        return self._monitor.timeout_error(waiting_for)
