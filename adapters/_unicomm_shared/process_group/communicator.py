"""The calls of one process group, from its start to its end."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import unicomm as uc
from unicomm.plugin import Streams, Tensor, Work, close_at_exit, enqueue, sibling, together

from .collectives import Collectives, Tensors
from .device_messages import DeviceMessages
from .messages import Messages, Tally
from .staging import CPU, Staged
from .toolkit import Toolkit

#: A method of Collectives, or a function with the same first three arguments.
Collective = Callable[..., None]

_COLLECTIVE = "a process group's collective"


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
        self._toolkit, self._tally, self._forming = toolkit, tally, threading.RLock()
        self._streams = functools.cache(toolkit.streams)
        self._messages = Messages(group, timeout, tally)
        self._device_messages = DeviceMessages(self._messages, toolkit)
        #: In each order, the latest collective that was started.
        self._latest: dict[Collectives, Work[None]] = {}
        self._batch: list[Work[None]] | None = None
        close_at_exit(group, self.shutdown, self._is_busy)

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
    ) -> Work[None]:
        """Like `call`, but on the group's own thread or stream."""
        order = self.order(self._is_on_device(outputs or inputs))
        calls = functools.partial(self._run, order, timeout, collective, outputs, inputs, *args)
        return self.start_in(order, calls, outputs + inputs)

    def order(self, on_device: bool) -> Collectives:
        """For a caller that makes a single op's call on its `group` directly."""
        if self.ended:
            raise self.ended
        return (self.on_device or self._form_device_order()) if on_device else self.on_cpu

    def start_in(
        self, order: Collectives, calls: Callable[[], None], tensors: Tensors
    ) -> Work[None]:
        """Starts a function that makes calls on the order's group, and touches only the tensors.

        It must give no result, as the order's latest work would keep that alive.
        """
        return self.note_started(order, enqueue(order.group, _COLLECTIVE, calls, tensors))

    def note_started(self, order: Collectives, work: Work[Any]) -> Work[None]:
        """For a caller that has started a call on the order's group itself."""
        self._latest[order] = work
        return self._started(work)

    def barrier(self, *, on_device: bool = False, timeout: float | None = None) -> Work[None]:
        """Started, in either order. When it ends, so have this rank's collectives in both."""
        order = self.order(on_device)
        earlier = [work for each, work in [*self._latest.items()] if each is not order]

        def meet(_: Collectives) -> None:
            for work in earlier:
                work.finish()
            (self.on_device or order).group.check()
            order.group.barrier()

        return self.start_in(order, functools.partial(self._run, order, timeout, meet), [])

    def send(self, tensor: Tensor, peer: int, tag: int = 0) -> Work[None]:
        """Never blocks. Messages with one tag arrive in order."""
        if streams := self._route("send", tensor, peer, tag):
            return self._started(self._device_messages.transfer(streams, tensor, self.rank, peer))
        return self._started(self._messages.send(Staged(self._toolkit, tensor), peer, tag))

    def recv(self, tensor: Tensor, peer: int | None, tag: int = 0) -> Work[None]:
        """Never blocks. With a tally, `peer` may be None for any."""
        if not (streams := self._route("recv", tensor, peer, tag)):
            return self._started(self._messages.recv(Staged(self._toolkit, tensor), peer, tag))
        if peer is None:
            raise uc.UnsupportedError("recv: a device tensor needs a source, or a tag other than 0")
        return self._started(self._device_messages.transfer(streams, tensor, peer, self.rank))

    def begin_batch(self) -> None:
        """This thread's device messages wait for `end_batch`. Other calls start at once."""
        self._batch = []
        self._device_messages.begin_batch()

    def end_batch(self) -> list[Work[None]]:
        """All that has been started since `begin_batch`."""
        works, self._batch = self._batch, None
        self._device_messages.end_batch()
        return works or []

    def set_timeout(self, seconds: float) -> None:
        self.timeout = self._messages.timeout = seconds  # first, as a call under way may restore it
        for group in self._groups():
            uc.adopt(group, timeout=seconds)

    def shutdown(self) -> None:
        """Delivers what has been started, and raises an error that nobody has waited for."""
        if not self.ended:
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
        if timeout:
            uc.adopt(order.group, timeout=timeout)
        try:
            with self._toolkit.unrecorded():
                collective(order, *args)
        finally:
            if timeout and not self.ended:
                uc.adopt(order.group, timeout=self.timeout)

    def _started(self, work: Work[None]) -> Work[None]:
        if self._batch is not None:
            self._batch.append(work)
        return work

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

    def _is_busy(self) -> bool:
        works = *self._latest.values(), *self._messages.latest_sends.values()
        return not all(work.outcome.done() for work in works) or self._device_messages.is_sending()

    def _close(self, error: uc.CommError) -> None:
        self.ended = error
        with contextlib.ExitStack() as steps:  # last to first, whichever raises
            while self.when_closed:
                steps.callback(self.when_closed.pop(0))
            steps.callback(self._messages.close, error)
            steps.callback(self._device_messages.close)
            for order in self._orders():  # a barrier on CPU still needs the device's group
                steps.callback(order.group.close)
            if self._tally:  # a peer that sees this rank go must know of all its messages
                steps.callback(self._tally.close)
