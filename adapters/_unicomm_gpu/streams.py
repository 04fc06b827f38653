"""The streams that a connection has queued work on."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from cuda.bindings import driver as cu

from unicomm import CommError
from unicomm.plugin import Call, Connection, Device, Peers

from .driver import Allocation, CudaError, checked, gpu


class StreamConnection(Connection):
    """Keeps a group's work in the order of its calls, whichever streams they use."""

    asynchronous = True

    def __init__(self, peers: Peers, device: Device) -> None:
        self.peers, self.gpu = peers, gpu(device.ordinal)
        self._last: int | None = None
        self._current: Callable[[], int] | None = None

    def stream_getter(self, call: Call) -> Callable[[], int]:
        """Gives the framework's current stream, made to follow the group's earlier work."""
        current = self._current = functools.partial(call.framework.stream, call.device)

        def stream() -> int:
            now = current()
            if now != self._last:
                self._follow(now)
            return now

        return stream

    @functools.cached_property
    def side_streams(self) -> list[int]:
        """Two, for transfers beside a GEMM. Their kernels go ahead of the GEMM's next blocks."""
        with self.gpu:
            _, urgent = checked(cu.cuCtxGetStreamPriorityRange())
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            streams = [int(checked(cu.cuStreamCreateWithPriority(flags, urgent))) for _ in range(2)]
        self._owned = [Allocation(self.gpu, stream, cu.cuStreamDestroy) for stream in streams]
        return streams

    def synchronize(self) -> None:
        try:
            self.drain(self.peers.check)
        except CudaError as error:
            raise CommError(f"device work failed: {error}") from None

    def drain(self, poll: Callable[[], None] = lambda: None) -> None:
        if self._last is not None and self._current is not None:
            # A replayed graph is on the current stream, and not on the one that captured it.
            self.gpu.wait({self._last, self._current()}, poll)

    def _follow(self, stream: int) -> None:
        last, self._last = self._last, stream
        if last is None:
            return
        with self.gpu:
            # An event cannot cross into or out of a capture. There the caller orders the work.
            if capture_of(last) == capture_of(stream):
                Mark(last).hold(stream)


class Mark:
    """The present end of a stream's queue."""

    _destroy: Callable[[], object] = type(None)  # until there is an event

    def __init__(self, stream: int) -> None:
        self._event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        checked(cu.cuEventRecord(self._event, stream))
        self._destroy = functools.partial(cu.cuEventDestroy, self._event)

    # It runs no Python code, in which Ctrl-C would be lost: marks are freed in the middle of calls.
    __del__ = property(operator.attrgetter("_destroy"))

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
