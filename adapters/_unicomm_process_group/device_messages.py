"""Messages from device to device.

A device send or receive holds up its stream, and its group, until the partner runs. So each
direction between two ranks has a group and a stream of its own, and no order of calls can deadlock.
"""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import unicomm as uc
from unicomm.plugin import Outcome, Streams, Tensor, Worker, sibling

from .streams import Mark, mark
from .toolkit import Toolkit

_POLL_SECONDS = 0.002
_SENDER, _RECEIVER = 0, 1


@dataclass
class _Direction:
    stream: Any
    worker: Worker = field(default_factory=Worker)
    group: uc.Group | None = None
    #: The latest call that had to wait for the connection.
    delayed: Outcome[Any] | None = None
    end: Mark | None = None
    #: The tensors that the allocator does not know to be in use, with the ends of their transfers.
    kept: deque[tuple[Mark, Tensor]] = field(default_factory=deque)

    def keep(self, end: Mark, tensor: Tensor) -> None:
        while self.kept and not end.streams.is_capturing() and self.kept[0][0].is_reached():
            self.kept.popleft()
        self.kept.append((end, tensor))


class DeviceMessages:
    def __init__(self, group: uc.Group, toolkit: Toolkit) -> None:
        self._group, self._toolkit, self._rank = group, toolkit, group.rank
        self._directions: dict[tuple[int, int], _Direction] = {}

    def transfer(self, streams: Streams, tensor: Tensor, src: int, dst: int) -> Outcome[Any]:
        """The outcome is the place in the direction's stream where the transfer ends."""
        if (src, dst) not in self._directions:
            self._directions[src, dst] = _Direction(streams.new())
        direction, ready = self._directions[src, dst], mark(streams)

        def move() -> None:
            with self._toolkit.unrecorded():
                if src == self._rank:
                    uc.send(tensor, _RECEIVER, group=direction.group)
                else:
                    uc.recv(tensor, _SENDER, group=direction.group)

        def queue() -> Mark:
            if direction.group is None:
                direction.group = sibling(self._group, f"messages {src} to {dst}", [src, dst])
            ready.then(direction.stream, move)
            end = direction.end = mark(streams, direction.stream)
            if not streams.protect(tensor, direction.stream):  # the caller may free it at once
                direction.keep(end, tensor)
            return end

        # The first call connects, which waits for the peer's host.
        if direction.group is None or (direction.delayed and not direction.delayed.done()):
            direction.delayed = direction.worker.submit(queue)
            return direction.delayed
        outcome: Outcome[Any] = Outcome()
        outcome.set_result(queue())
        return outcome

    def groups(self) -> list[uc.Group]:
        return [direction.group for direction in self._directions.values() if direction.group]

    def delayed_sends(self) -> list[Outcome[Any]]:
        return [direction.delayed for direction in self._outgoing() if direction.delayed]

    def is_sending(self) -> bool:
        return any(each.end and not each.end.is_reached() for each in self._outgoing())

    def finish(self, seconds: float) -> None:
        """Ends the transfers that find no partner in time. Closing would wait for them."""
        deadline = time.monotonic() + seconds
        for direction in self._directions.values():
            while direction.group and direction.end and not direction.end.is_reached():
                if time.monotonic() > deadline:
                    direction.group.abort("closed the group with a message under way")
                    break
                time.sleep(_POLL_SECONDS)

    def close(self, seconds: float) -> None:
        for direction in self._directions.values():
            if direction.group:
                direction.group.close()
            direction.worker.close(seconds)
            direction.kept.clear()

    def _outgoing(self) -> list[_Direction]:
        return [direction for (src, _), direction in self._directions.items() if src == self._rank]
