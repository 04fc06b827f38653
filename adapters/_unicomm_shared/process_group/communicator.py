"""The calls of one process group, from its start to its end."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

import unicomm as uc
from unicomm.plugin import Outcome, Streams, Tensor, enqueue, sibling, together

from .collectives import Collectives, Tensors
from .device_messages import DeviceMessages
from .handles import Batch, Handle, Transfer
from .messages import Messages, Tally
from .staging import CPU, Staged
from .toolkit import Toolkit

#: A method of Collectives, or a function with the same first three arguments.
Collective = Callable[..., None]

_COLLECTIVE = "a process group's collective"
_THREAD_EXIT_SECONDS = 1.0
#: For a receiver at exit. It is short, as the peer may instead be waiting for this rank.
_LAST_SEND_SECONDS = 30.0


class Communicator:
    """CPU and device collectives have separate orders, so one thread may make each kind."""

    def __init__(
        self, group: uc.Group, toolkit: Toolkit, timeout: float, tally: Tally | None = None
    ) -> None:
        """`group` has that timeout, in seconds. Nothing else may use it, and it ends with this."""
        self.rank, self.size, self.timeout = group.rank, group.size, timeout
        self.on_cpu = Collectives(group, toolkit)
        #: Made by the first collective on a device.
        self.on_device: Collectives | None = None
        #: Why it takes no more calls.
        self.ended: uc.CommError | None = None
        #: Each is called once, at the end.
        self.when_closed: list[Callable[[], None]] = []
        self._toolkit, self._forming = toolkit, threading.RLock()
        self._streams = functools.cache(toolkit.streams)
        self._messages = Messages(group, timeout, tally)
        self._device_messages = DeviceMessages(group, toolkit)
        #: In each order, the latest collective that was started.
        self._latest: dict[Collectives, Handle] = {}
        self._batch: list[Handle] | None = None
        # Before unicomm closes its groups. A thread that is still inside torch aborts the exit.
        # All groups without sends go first, so that no peer waits in one of them meanwhile.
        self._at_exit = [
            Finalize(None, self._leave_unless_sending, exitpriority=11),
            Finalize(None, self._leave, exitpriority=10),
        ]

    def call(
        self,
        collective: Collective,
        outputs: Tensors,
        inputs: Tensors,
        *args: Any,
        timeout: float | None = None,
    ) -> None:
        """Runs `collective(collectives, outputs, inputs, *args)`, on the current stream."""
        order = self.order(self._is_on_device(outputs or inputs))
        calls = functools.partial(self._run, order, timeout, collective, outputs, inputs, *args)
        together(order.group, _COLLECTIVE, calls)

    def start(
        self,
        collective: Collective,
        outputs: Tensors,
        inputs: Tensors,
        *args: Any,
        timeout: float | None = None,
    ) -> Handle:
        """Like `call`, but on the group's own thread or stream."""
        order = self.order(self._is_on_device(outputs or inputs))
        calls = functools.partial(self._run, order, timeout, collective, outputs, inputs, *args)
        return self.start_in(order, calls, outputs + inputs)

    def order(self, on_device: bool) -> Collectives:
        """For a caller that makes a single op's call on its `group` directly."""
        if self.ended:
            raise self.ended
        return (self.on_device or self._form_device_order()) if on_device else self.on_cpu

    def start_in(self, order: Collectives, calls: Callable[[], None], tensors: Tensors) -> Handle:
        """Starts a function that makes calls on the order's group, and touches only the tensors."""
        work = enqueue(order.group, _COLLECTIVE, calls, tensors)
        handle = self._latest[order] = Handle(_COLLECTIVE, work)
        return self._started(handle)

    def barrier(self, *, on_device: bool = False, timeout: float | None = None) -> Handle:
        """Started, in either order. When it ends, so have this rank's collectives in both."""
        order = self.order(on_device)
        earlier = [handle for each, handle in [*self._latest.items()] if each is not order]

        def meet(_: Collectives) -> None:
            for handle in earlier:
                handle.work.outcome.wait()
            (self.on_device or order).group.check()
            order.group.barrier()

        return self.start_in(order, functools.partial(self._run, order, timeout, meet), [])

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        """Never blocks. Messages with one tag arrive in order."""
        if streams := self._route("send", tensor, peer, tag):
            transfer = self._on_device(streams, tensor, self.rank, peer)
        else:
            transfer = Transfer(self._messages.send(Staged(self._toolkit, tensor), peer, tag))
        return self._started(Handle(f"send to rank {peer}", transfer, [peer]))

    def recv(self, tensor: Tensor, peer: int | None, tag: int = 0) -> Handle:
        """Never blocks. With a tally, `peer` may be None for any."""
        name = "recv" if peer is None else f"recv from rank {peer}"
        if not (streams := self._route("recv", tensor, peer, tag)):
            receive = self._messages.recv(Staged(self._toolkit, tensor), peer, tag)
            return self._started(Handle(name, Transfer(receive.outcome), receive.source))
        if peer is None:
            raise uc.UnsupportedError("recv: a device tensor needs a source, or a tag other than 0")
        transfer = self._on_device(streams, tensor, peer, self.rank)
        return self._started(Handle(name, transfer, [peer]))

    def begin_batch(self) -> None:
        """This thread's device messages wait for `end_batch`. Other calls start at once."""
        self._batch = []
        self._device_messages.begin_batch()

    def end_batch(self) -> Batch:
        """All that has been started since `begin_batch`."""
        handles, self._batch = self._batch, None
        self._device_messages.end_batch()
        return Batch(handles or [])

    def set_timeout(self, seconds: float) -> None:
        for group in self._groups():
            uc.adopt(group, timeout=seconds)
        self.timeout = self._messages.timeout = seconds

    def shutdown(self) -> None:
        """First finishes the collectives and sends that have been started."""
        if not self.ended:
            self._device_messages.end_batch()
            for outcome in (*self._collectives(), *self._sends()):
                outcome.wait()
            self._device_messages.finish(self.timeout)
            self._close(uc.CommError("the process group has been destroyed"))

    def abort(self) -> None:
        """Ends every rank's calls with PeerLostError."""
        if not self.ended:
            for group in self._groups():
                group.abort()
            self._close(uc.PeerLostError(f"rank {self.rank} aborted the group", [self.rank]))

    def _is_on_device(self, tensors: Tensors) -> bool:
        return bool(tensors) and self._toolkit.framework.device(tensors[0]) != CPU

    def _form_device_order(self) -> Collectives:
        with self._forming:
            if self.on_device is None:
                try:
                    group = sibling(self.on_cpu.group, "device collectives", range(self.size))
                except BaseException as error:  # the call has counted on some ranks only
                    self.on_cpu.group.abort(f"could not join the device's collectives: {error!r}")
                    raise
                self.on_device = Collectives(group, self._toolkit)
            return self.on_device

    def _run(
        self, order: Collectives, timeout: float | None, collective: Collective, *args: Any
    ) -> None:
        if self.ended:  # while the call was queued
            raise self.ended
        if timeout:
            uc.adopt(order.group, timeout=timeout)
        try:
            with self._toolkit.unrecorded():
                collective(order, *args)
        finally:
            if timeout and not self.ended:
                uc.adopt(order.group, timeout=self.timeout)

    def _started(self, handle: Handle) -> Handle:
        if self._batch is not None:
            self._batch.append(handle)
        return handle

    def _on_device(self, streams: Streams, tensor: Tensor, src: int, dst: int) -> Transfer:
        messages = self._device_messages
        return Transfer(messages.transfer(streams, tensor, src, dst), messages.end_batch)

    def _route(self, op: str, tensor: Tensor, peer: int | None, tag: int) -> Streams | None:
        """The device's streams, if the message stays on it. Only the host can match tags."""
        if self.ended:
            raise self.ended
        if peer is not None and not 0 <= peer < self.size:
            raise ValueError(f"{op}: {peer} is not a rank of a group of {self.size}")
        device = self._toolkit.framework.device(tensor)
        stays = device != CPU and tag == 0 and peer != self.rank
        return self._streams(device) if stays else None

    def _orders(self) -> list[Collectives]:
        return [order for order in (self.on_device, self.on_cpu) if order]

    def _groups(self) -> list[uc.Group]:
        return [*(order.group for order in self._orders()), *self._device_messages.groups()]

    def _collectives(self) -> list[Outcome[Any]]:
        return [handle.work.outcome for handle in [*self._latest.values()]]

    def _sends(self) -> list[Outcome[Any]]:
        """The last to each peer, as far as the host moves them."""
        return [*self._messages.latest_sends.values(), *self._device_messages.delayed_sends()]

    def _leave_unless_sending(self) -> None:
        if all(send.done() for send in self._sends()) and not self._device_messages.is_sending():
            self._leave()

    def _leave(self) -> None:
        """Only sends get time to finish, and only if the program has not raised."""
        has_raised = hasattr(sys, "last_value")
        for_sends = _THREAD_EXIT_SECONDS if has_raised else min(self.timeout, _LAST_SEND_SECONDS)
        if _end_within(self._collectives(), _THREAD_EXIT_SECONDS) and _end_within(
            self._sends(), for_sends
        ):
            is_sending = self._device_messages.is_sending()
            self._device_messages.finish(for_sends if is_sending else _THREAD_EXIT_SECONDS)
            self.shutdown()
        else:
            self.abort()

    def _close(self, error: uc.CommError) -> None:
        self.ended = error
        for step in self._at_exit:
            step.cancel()
        self._messages.end(error)
        for order in self._orders():
            order.group.close()
        for part in (self._device_messages, self._messages):
            part.close(_THREAD_EXIT_SECONDS)
        while self.when_closed:
            self.when_closed.pop()()


def _end_within(outcomes: list[Outcome[Any]], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    return all(outcome.wait(deadline - time.monotonic()) for outcome in outcomes)
