"""Messages from device to device.

A device send or receive holds up its stream, and its group, until the partner runs. So each
direction between two ranks has a group and a stream of its own, and no order of calls can deadlock.
"""

from __future__ import annotations

import functools
import threading
import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import unicomm as uc
from unicomm.plugin import Outcome, Tensor, Worker

from . import _streams
from ._joining import join
from ._messages import Messages

# A process joins one group at a time. Two ranks take their locks in the order of their world ranks.
_joining = threading.Lock()
_POLL_SECONDS = 0.002
_SET_UP_TAG = -(1 << 40)  # and the next; torch's tags have 32 bits


@dataclass
class _Direction:
    stream: Any
    worker: Worker = field(default_factory=Worker)
    group: uc.Group | None = None
    #: The latest call that had to wait for the connection.
    delayed: Outcome[Any] | None = None
    end: _streams.Mark | None = None


class DeviceMessages:
    def __init__(self, messages: Messages, store: Any, rank: int, world_ranks: list[int]) -> None:
        self._messages, self._store = messages, store
        self._rank, self._world_ranks = rank, world_ranks
        self._directions: dict[tuple[int, int], _Direction] = {}

    def transfer(self, tensor: Tensor, src: int, dst: int, timeout: timedelta) -> Outcome[Any]:
        """The outcome is the place in the direction's stream where the transfer ends."""
        if (src, dst) not in self._directions:
            self._directions[src, dst] = _Direction(_streams.side_stream(tensor.device))
        direction, ready = self._directions[src, dst], _streams.mark(tensor.device)

        def move(x: Tensor) -> None:
            if src == self._rank:
                uc.send(x, 1, group=direction.group)
            else:
                uc.recv(x, 0, group=direction.group)

        @torch.inference_mode()  # type: ignore[untyped-decorator]
        def queue() -> _streams.Mark:
            if direction.group is None:
                direction.group = self._connect(src, dst, timeout)
            job = functools.partial(move, tensor)
            direction.end = _streams.run_on(direction.stream, ready, [tensor], job)
            return direction.end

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
        mine = (direction for (src, _), direction in self._directions.items() if src == self._rank)
        return [direction.delayed for direction in mine if direction.delayed]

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

    def _connect(self, src: int, dst: int, timeout: timedelta) -> uc.Group:
        peer, tag = src + dst - self._rank, _SET_UP_TAG + (src < dst)
        token, world_rank = torch.empty(0, device="cpu"), self._world_ranks[self._rank]
        leads = world_rank < self._world_ranks[peer]
        if not leads:
            self._messages.send(token, peer, tag)
        self._messages.recv(token, peer, tag).outcome.result()
        with _joining:
            if leads:
                self._messages.send(token, peer, tag)
            store = dist.PrefixStore(f"direction/{src}/{dst}", self._store.clone())
            return join(store, int(self._rank == dst), 2, world_rank, timeout)
