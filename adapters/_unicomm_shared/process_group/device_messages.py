"""Messages from device to device.

A device send or receive holds up its stream, and its group, until the partner runs. So each
direction between two ranks has a group and a stream of its own, and no order of calls can deadlock.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import unicomm as uc
from _unicomm_shared.gpu.batching import batch_of
from unicomm.plugin import (
    DType,
    Promise,
    SideStream,
    Spec,
    Streams,
    Tensor,
    Worker,
    compares_messages,
    is_interrupt,
    is_unwinding,
    reraise_interrupt,
    sibling,
    wait_until,
)

from .messages import Messages
from .staging import CPU, Staged
from .toolkit import Toolkit

_SENDER, _RECEIVER = 0, 1
#: At the end, for receives, and for sends too after an exception.
_LAST_SECONDS = 1.0
#: The tag of the empty host message by which a sender says that it has come.
_GREETING, _NOTHING = -(2**63), Spec((0,), DType("uint8", 1), CPU)


class Transfer(Promise[None]):
    """It ends on the host once it is in its direction's stream."""

    def __init__(
        self, messages: DeviceMessages, streams: Streams, tensor: Tensor, src: int, dst: int
    ) -> None:
        self.is_send = src == messages.rank
        super().__init__(messages.group, *(("send", dst) if self.is_send else ("recv", src)))
        self._messages, self.tensor, self.ranks = messages, tensor, (src, dst)
        #: Where the caller's stream was at the call.
        self.ready = streams.mark(streams.current())

    def expect(self) -> Any:
        self._messages.end_batch()  # nobody could else wait for a message that it holds back
        return super().expect()

    def finish(self) -> None:
        try:
            super().finish()
        except BaseException as error:  # the message would go to a tensor that nobody looks at
            if not self.is_send and is_interrupt(error):
                self._messages.group.abort("was interrupted in a recv")
            raise

    def done(self) -> bool:
        if not self.outcome.done():
            self._messages.end_batch()
        return super().done()


@dataclass
class _Direction:
    side: SideStream
    worker: Worker = field(default_factory=Worker)
    group: uc.Group | None = None
    #: The latest message, and the latest that had to wait for the connection.
    latest: Transfer | None = None
    delayed: Transfer | None = None

    def is_connected(self) -> bool:
        """Whether a message can be queued at once. The first has to wait for the peer's host."""
        if self.delayed and self.delayed.outcome.done():
            self.delayed = None
        return self.group is not None and self.delayed is None

    def is_idle(self) -> bool:
        return not self.latest or self.latest.is_captured or self.latest.done()


class _Thread(threading.local):
    #: In a batch: the messages that have not been queued.
    held: list[Transfer] | None = None


class DeviceMessages:
    def __init__(self, on_host: Messages, toolkit: Toolkit) -> None:
        self.group = group = on_host.group
        self._on_host, self._toolkit, self.rank = on_host, toolkit, group.rank
        self._directions: dict[tuple[int, int], _Direction] = {}
        self._thread, self._compares = _Thread(), compares_messages(group)

    def transfer(self, streams: Streams, tensor: Tensor, src: int, dst: int) -> Transfer:
        message, held = Transfer(self, streams, tensor, src, dst), self._thread.held
        if (direction := self._directions.get(message.ranks)) is None:
            framework = self._toolkit.framework
            side = SideStream(framework, framework.device(tensor), streams, has_results=False)
            direction = self._directions[message.ranks] = _Direction(side)
        # Those that wait for the peer's host go by themselves, as it may take them in any order.
        if not direction.is_connected() or (held is not None and self._compares):
            direction.delayed = direction.latest = message
            direction.worker.submit(partial(self._connect_and_queue, message))
        elif held is None:
            self._end(message, self._move(message))
        else:
            held.append(message)
        return message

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
        held.sort(key=lambda message: message.ranks)
        moved, refused = [], []
        try:
            with batch_of({self._toolkit.framework.pointer(each.tensor) for each in held}):
                for message in held:
                    try:
                        moved.append((message, self._move(message)))
                    except (TypeError, ValueError, uc.UnsupportedError) as refusal:
                        reraise_interrupt(refusal)
                        message.end(None, refusal)  # the others can still go
                        refused.append(message)
            for message, place in moved:
                self._end(message, place)
        except BaseException as error:
            for message in held:
                message.end(None, error)
                message.outcome.exception()  # the caller is about to see it
                if group := self._directions[message.ranks].group:
                    group.abort(f"could not queue a batch of messages: {error!r}")
            raise
        for message in refused:
            message.wait()  # a refusal is raised at once, as it is outside a batch

    def groups(self) -> list[uc.Group]:
        return [direction.group for direction in self._directions.values() if direction.group]

    def is_sending(self) -> bool:
        outgoing = (each for (src, _), each in self._directions.items() if src == self.rank)
        return not all(direction.is_idle() for direction in outgoing)

    def finish(self, timeout: float) -> None:
        """Ends the transfers that find no partner in time. Closing would wait for them."""
        self.end_batch()
        directions = self._directions.values()
        wait_until(lambda: not self.is_sending(), _LAST_SECONDS if is_unwinding() else timeout)
        wait_until(lambda: all(each.is_idle() for each in directions), _LAST_SECONDS)
        for direction in directions:
            if direction.group and not direction.is_idle():
                direction.group.abort("closed the group with a message under way")

    def close(self) -> None:
        for _, direction in sorted(self._directions.items()):  # NCCL may wait for the peer's close
            if direction.group:
                direction.group.close()
            direction.worker.close(_LAST_SECONDS)
        self._directions.clear()

    def _connect_and_queue(self, message: Transfer) -> None:
        (src, dst), direction = message.ranks, self._directions[message.ranks]
        try:
            if direction.group is None:
                self._greet(src, dst)
                direction.group = sibling(self.group, f"messages {src} to {dst}", [src, dst])
            place = self._move(message)
            message.tensor = None
            message.end(None, place=place)
        except Exception as error:
            message.end(None, error)

    def _greet(self, src: int, dst: int) -> None:
        """A receive on the host may stand open, whereas a wait in a group's set-up times out."""
        nothing = Staged(self._toolkit, self._toolkit.framework.empty(_NOTHING))
        if src == self.rank:
            self._on_host.send(nothing, dst, _GREETING)
        else:
            self._on_host.recv(nothing, src, _GREETING).outcome.result()

    def _move(self, message: Transfer) -> Any:
        direction, tensor = self._directions[message.ranks], message.tensor

        def move() -> None:
            with self._toolkit.unrecorded():
                if message.is_send:
                    uc.send(tensor, _RECEIVER, group=direction.group)
                else:
                    message.standing_open(lambda: uc.recv(tensor, _SENDER, group=direction.group))

        return direction.side.start(move, [tensor], message.ready)[1]

    def _end(self, message: Transfer, place: Any) -> None:
        """Once it is on its stream, which keeps its tensor for as long as it must."""
        self._directions[message.ranks].latest, message.tensor = message, None
        message.end(None, place=place)
