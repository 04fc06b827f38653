"""Messages from device to device.

A device send or receive holds up its stream, and its group, until the partner runs. So each
direction between two ranks has a group and a stream of its own, and no order of calls can deadlock.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import unicomm as uc
from _unicomm_shared.gpu.batching import batch_of
from unicomm.plugin import (
    Outcome,
    Streams,
    Tensor,
    Worker,
    compares_messages,
    reraise_interrupt,
    sibling,
)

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

    def is_connected(self) -> bool:
        """Whether a message can be queued at once. The first has to wait for the peer's host."""
        return self.group is not None and (self.delayed is None or self.delayed.done())

    def keep(self, end: Mark, tensor: Tensor) -> None:
        while self.kept and not end.streams.is_capturing() and self.kept[0][0].is_reached():
            self.kept.popleft()
        self.kept.append((end, tensor))


class _Message(NamedTuple):
    src: int
    dst: int
    tensor: Tensor
    #: Where the caller's stream was at the call.
    ready: Mark


class _Thread(threading.local):
    #: In a batch: the messages that have not been queued, each with its outcome.
    held: list[tuple[_Message, Outcome[Any]]] | None = None


class DeviceMessages:
    def __init__(self, group: uc.Group, toolkit: Toolkit) -> None:
        self._group, self._toolkit, self._rank = group, toolkit, group.rank
        self._directions: dict[tuple[int, int], _Direction] = {}
        self._thread, self._compares = _Thread(), compares_messages(group)

    def transfer(self, streams: Streams, tensor: Tensor, src: int, dst: int) -> Outcome[Any]:
        """The outcome is the place in the direction's stream where the transfer ends."""
        if (src, dst) not in self._directions:
            self._directions[src, dst] = _Direction(streams.new())
        direction, message = self._directions[src, dst], _Message(src, dst, tensor, mark(streams))
        # Those that wait for the peer's host go by themselves, as it may take them in any order.
        if not direction.is_connected() or (self._thread.held is not None and self._compares):
            direction.delayed = direction.worker.submit(partial(self._connect_and_queue, message))
            return direction.delayed
        outcome: Outcome[Any] = Outcome()
        if self._thread.held is None:
            self._move(message)
            outcome.set_result(self._end_of(message))
        else:
            self._thread.held.append((message, outcome))
        return outcome

    def begin_batch(self) -> None:
        """Holds back this thread's messages until `end_batch`, or until it waits for one."""
        if self._thread.held is None:
            self._thread.held = []

    def end_batch(self) -> None:
        """Queues them as one, and in the same order on all ranks.

        The batch then finishes even on a device that runs its streams' kernels one at a time.
        """
        held, self._thread.held = self._thread.held, None
        if not held:
            return
        held.sort(key=lambda pair: (pair[0].src, pair[0].dst))
        try:
            with batch_of({self._toolkit.framework.pointer(each.tensor) for each, _ in held}):
                for message, outcome in held:
                    try:
                        self._move(message)
                    except (TypeError, ValueError, uc.UnsupportedError) as refusal:
                        reraise_interrupt(refusal)
                        outcome.set_exception(refusal)  # the others can still go
            for message, outcome in held:
                if not outcome.done():
                    outcome.set_result(self._end_of(message))
        except BaseException as error:
            for message, outcome in held:
                outcome.set_exception(error)
                if group := self._directions[message.src, message.dst].group:
                    group.abort(f"could not queue a batch of messages: {error!r}")
            raise
        for _, outcome in held:
            outcome.result()  # a refusal is raised at once, as it is outside a batch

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
        for _, direction in sorted(self._directions.items()):  # NCCL may wait for the peer's close
            if direction.group:
                direction.group.close()
            direction.worker.close(seconds)
            direction.kept.clear()

    def _connect_and_queue(self, message: _Message) -> Mark:
        src, dst = message.src, message.dst
        direction = self._directions[src, dst]
        if direction.group is None:
            direction.group = sibling(self._group, f"messages {src} to {dst}", [src, dst])
        self._move(message)
        return self._end_of(message)

    def _move(self, message: _Message) -> None:
        direction = self._directions[message.src, message.dst]

        def move() -> None:
            with self._toolkit.unrecorded():
                if message.src == self._rank:
                    uc.send(message.tensor, _RECEIVER, group=direction.group)
                else:
                    uc.recv(message.tensor, _SENDER, group=direction.group)

        message.ready.then(direction.stream, move)

    def _end_of(self, message: _Message) -> Mark:
        """Once it is on its stream."""
        direction, streams = self._directions[message.src, message.dst], message.ready.streams
        end = direction.end = mark(streams, direction.stream)
        if not streams.protect(message.tensor, direction.stream):  # the caller may free it at once
            direction.keep(end, message.tensor)
        return end

    def _outgoing(self) -> list[_Direction]:
        return [direction for (src, _), direction in self._directions.items() if src == self._rank]
