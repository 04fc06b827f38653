"""Messages from device to device.

A device send or receive holds up its stream, and its group, until the partner runs. So each
direction between two ranks has a group and a stream of its own, and no order of calls can deadlock.
"""

from __future__ import annotations

import functools
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import unicomm as uc
from unicomm.plugin import Tensor, Worker

from . import _streams
from ._joining import join
from ._messages import Messages

# A process joins one group at a time. Two ranks take their locks in the order of their world ranks.
_joining = threading.Lock()
_POLL_SECONDS = 0.002
_SET_UP_TAG = -(1 << 40)  # and the next; torch's tags have 32 bits


@dataclass
class _Channel:
    stream: Any
    worker: Worker = field(default_factory=Worker)
    group: uc.Group | None = None
    #: The latest call that had to wait for the connection.
    delayed: Future[Any] | None = None
    end: _streams.Mark | None = None


class Channels:
    def __init__(self, messages: Messages, store: Any, rank: int, world_ranks: list[int]) -> None:
        self._messages, self._store = messages, store
        self._rank, self._world_ranks = rank, world_ranks
        self._channels: dict[tuple[int, int], _Channel] = {}

    def transfer(self, tensor: Tensor, src: int, dst: int, timeout: timedelta) -> Future[Any]:
        """The outcome is the place in the channel's stream where the transfer ends."""
        if (src, dst) not in self._channels:
            self._channels[src, dst] = _Channel(_streams.side_stream(tensor.device))
        channel, ready = self._channels[src, dst], _streams.mark(tensor.device)

        def move(x: Tensor) -> None:
            if src == self._rank:
                uc.send(x, 1, group=channel.group)
            else:
                uc.recv(x, 0, group=channel.group)

        @torch.inference_mode()  # type: ignore[untyped-decorator]
        def queue() -> _streams.Mark:
            if channel.group is None:
                channel.group = self._connect(src, dst, timeout)
            job = functools.partial(move, tensor)
            channel.end = _streams.run_on(channel.stream, ready, [tensor], job)
            return channel.end

        # The first call connects, which waits for the peer's host.
        if channel.group is None or (channel.delayed and not channel.delayed.done()):
            channel.delayed = channel.worker.submit(queue)
            return channel.delayed
        outcome: Future[Any] = Future()
        outcome.set_result(queue())
        return outcome

    def groups(self) -> list[uc.Group]:
        return [channel.group for channel in self._channels.values() if channel.group]

    def delayed_sends(self) -> list[Future[Any]]:
        mine = (channel for (src, _), channel in self._channels.items() if src == self._rank)
        return [channel.delayed for channel in mine if channel.delayed]

    def finish(self, seconds: float) -> None:
        """Ends the transfers that find no partner in time. Closing would wait for them."""
        deadline = time.monotonic() + seconds
        for channel in self._channels.values():
            while channel.group and channel.end and not channel.end.is_reached():
                if time.monotonic() > deadline:
                    channel.group.abort("closed the group with a message under way")
                    break
                time.sleep(_POLL_SECONDS)

    def close(self, seconds: float) -> None:
        for channel in self._channels.values():
            if channel.group:
                channel.group.close()
            channel.worker.close(seconds)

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
            store = dist.PrefixStore(f"channel/{src}/{dst}", self._store.clone())
            return join(store, int(self._rank == dst), 2, world_rank, timeout)
