"""The waits of a library that does not say for whom a call waits, as NCCL and HCCL do not."""

from __future__ import annotations

import time

from unicomm.plugin import Peers

#: A call that lasts so long is taken to be waiting. The others need time to show that they are.
_WAITING_SECONDS, _COUNTED_SECONDS = 0.05, 0.2


class UnnamedWaits:
    """The group then goes by which of the other ranks are not waiting themselves."""

    def __init__(self, peers: Peers) -> None:
        self.others = [rank for rank in range(peers.size) if rank != peers.rank]
        self._peers, self._counted_until = peers, 0.0

    def note(self, since: float | None, is_connecting: bool = False) -> None:
        """For `Connection.fault`: since when the device has been in its present call."""
        now = time.monotonic()
        if since is None or now - since < _WAITING_SECONDS:
            return
        uncounted = 0.0
        if now - since > _COUNTED_SECONDS:
            uncounted, self._counted_until = now - max(since, self._counted_until), now
        self._peers.note_wait(self.others, uncounted, only_absent=is_connecting)
