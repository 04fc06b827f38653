"""The streams that a connection has queued work on."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from unicomm import CommError
from unicomm.plugin import Call, Connection, Device, Peers, PointerRunner, Runner

from ..stream_order import StreamOrder
from .driver import Allocation, CudaError, checked, gpu


class StreamConnection(Connection):
    """Keeps a group's work in the order of its calls, whichever streams they use."""

    asynchronous = True

    def __init__(self, peers: Peers, device: Device) -> None:
        self.peers, self.gpu = peers, gpu(device.ordinal)
        self._order = _DriverOrder()
        self._current: Callable[[], int] | None = None
        #: Whether a capture has been seen. One on the previous call's stream may not be.
        self.has_graphs = False

    def stream_getter(self, call: Call) -> Callable[[], int]:
        """Gives the framework's current stream, made to follow the group's earlier work."""
        current = self._current = functools.partial(call.framework.stream, call.device)
        order, is_permanent = self._order, call.framework.stream_is_permanent

        def stream() -> int:
            now = current()
            if now != order.last:
                with self.gpu:
                    self.has_graphs |= order.enter(now, is_permanent(call.device)) is not None
            return now

        return stream

    def releasing_stream(self, runner: Runner) -> Runner:
        """Every runner that uses `stream_getter` must go through this."""
        order = self._order

        def wrap(run: Callable[..., Any]) -> Callable[..., None]:
            def run_and_release(*arguments: Any) -> None:
                run(*arguments)
                if order.borrowed is not None:
                    with self.gpu:
                        order.leave(order.borrowed)

            return run_and_release

        if isinstance(runner, PointerRunner):
            runner.function = wrap(runner.function)
            runner.any_rows = runner.any_rows and wrap(runner.any_rows)
            return runner
        return wrap(runner)

    @functools.cached_property
    def side_stream(self) -> int:
        """For transfers beside a GEMM. Its kernels go ahead of the GEMM's next blocks."""
        with self.gpu:
            _, urgent = checked(cu.cuCtxGetStreamPriorityRange())
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            stream = int(checked(cu.cuStreamCreateWithPriority(flags, urgent)))
        self._owned = Allocation(self.gpu, stream, cu.cuStreamDestroy)
        return stream

    def synchronize(self) -> None:
        try:
            self.drain(self.peers.check)
        except CudaError as error:
            raise CommError(f"device work failed: {error}") from None

    def drain(self, poll: Callable[[], None] = lambda: None) -> None:
        order = self._order
        if self._current is None or (order.last is None and not order.is_marked):
            return
        # A replayed graph is on the current stream, and not on the one that captured it.
        now = self._current()
        if order.is_marked and order.marked_in is None:
            with self.gpu:
                order.hold(now)
        self.gpu.wait({now} if order.last is None else {now, order.last}, poll)


class _DriverOrder(StreamOrder):
    """Its methods need the device current."""

    _mark: Mark

    def capture_of(self, stream: int) -> int | None:
        return capture_of(stream)

    def record(self, stream: int) -> None:
        self._mark = Mark(stream)

    def hold(self, stream: int) -> None:
        self._mark.hold(stream)


class Mark:
    """The present end of a stream's queue."""

    _destroy: Callable[[], object] = type(None)  # until there is an event

    def __init__(self, stream: int) -> None:
        self._event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        checked(cu.cuEventRecord(self._event, stream))
        self._destroy = functools.partial(cu.cuEventDestroy, self._event)

    # It runs no Python code, in which Ctrl-C would be lost: marks are freed in the middle of calls.
    __del__ = property(operator.attrgetter("_destroy"))

    def move(self, stream: int) -> Mark:
        """To the present end of a stream, which costs less than a new mark."""
        checked(cu.cuEventRecord(self._event, stream))
        return self

    def hold(self, stream: int) -> None:
        """Makes another stream wait for it."""
        checked(cu.cuStreamWaitEvent(stream, self._event, 0))

    def is_pending(self) -> bool:
        # In the default mode, the query would break a capture on any stream of the process.
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _, mode = cu.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            return bool(cu.cuEventQuery(self._event)[0] == cu.CUresult.CUDA_ERROR_NOT_READY)
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)


def capture_of(stream: int) -> int | None:
    """The id of the capture that the stream is part of."""
    result, status, identity = cu.cuStreamGetCaptureInfo(stream)[:3]
    return int(identity) if not result and status else None
