"""A group's connection to HCCL: its handles, its faults and its end."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from _unicomm_shared.unnamed_waits import UnnamedWaits
from unicomm import CommError, UnsupportedError
from unicomm.plugin import Call, Connection, Device, Peers, Tensor, awake_seconds

from . import _cann, _linking, _serial, _topology
from ._agreement import Agreements
from ._cann import CannError
from ._joining import join
from ._progress import Progress
from ._replays import Replays
from ._stream_order import CannOrder


class Communicator(Connection):
    asynchronous = True

    def __init__(self, peers: Peers, device: Device) -> None:
        self.peers, self._ordinal = peers, device.ordinal
        self.closed = self._failed = False
        #: The fused MoE dispatch that still waits for its combine, if there is one.
        self.open_dispatch: Any = None
        #: Whether the communicator for those ops could not be made.
        self.lacks_experts = False
        #: Their constants, by number of experts and K.
        self.lookups: dict[tuple[int, int], Any] = {}
        self.agreements = Agreements(peers)
        #: The kinds of call that have been made.
        self._linked: set[Hashable] = set()
        self._error: CommError | None = None
        #: Reentrant, as a signal handler may call `fault` or `close` while its thread holds it.
        self._lock = threading.RLock()
        #: How many calls of `fault` are using the handles.
        self._readers = 0
        self._process = os.getpid()
        self._order, self._progress, self._waits = CannOrder(), Progress(), UnnamedWaits(peers)
        self._current_stream: Callable[[], int] | None = None

        generations, chips = zip(*peers.gather([_cann.generation(), _cann.chip()]), strict=True)
        if None in generations or len(set(generations)) > 1:
            raise UnsupportedError(
                f"it needs NPUs of one generation, A2, A3 or 950, not {', '.join(sorted({*chips}))}"
            )
        comm, self._context = join(peers, self._ordinal)
        self._handles = {"main": comm}
        with _cann.current(self._context), _cann.despite_captures():
            self._replays = Replays(self._ordinal)
        needs_mesh = generations[0] == "A2" and not peers.only_messages
        #: Why the fused matmuls cannot run on these NPUs.
        self.gap_in_mesh = _topology.gap_in_mesh(peers, self._ordinal) if needs_mesh else None
        # Handlers run last to first, so this one runs before the framework shuts the runtime down.
        atexit.register(self._finish)

    def name(self, purpose: str = "main") -> str:
        """What the vendor's fused ops call a communicator. Collective for a new purpose."""
        if purpose not in self._handles:
            comm, _ = join(self.peers, self._ordinal)
            with self._lock:
                self._handles[purpose] = comm
        name = ctypes.create_string_buffer(_cann.NAME_BYTES)
        _cann.call("HcclGetCommName", self._handles[purpose], name)
        return name.value.decode()

    @contextlib.contextmanager
    def queueing(self, call: Call, results: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
        """The HCCL handle and the current stream, for work to be queued at once.

        At the end, `results` has what the work writes, which a replay spoils after a failure.
        Reading the stream empties torch_npu's task queue. With a stream that was read earlier,
        HCCL could overtake the op that makes its input.
        """
        if self.closed:
            raise CommError("HCCL has been closed")
        self._current_stream = functools.partial(call.framework.stream, call.device)
        with self._reporting():
            stream = self._read_stream()
            with _cann.current(self._context):
                if stream != self._order.last:
                    self._order.enter(stream, call.framework.stream_is_permanent(call.device))
                if _cann.is_capturing(stream):
                    self._replays.enter(stream)
                    yield self._handles["main"], stream
                    self._replays.leave(call, self._read_stream(), results)
                else:
                    with self._lock:
                        start = self._progress.mark(stream)
                    yield self._handles["main"], stream
                    stream = self._read_stream()
                    with self._lock:
                        self._progress.add(start, stream, self.peers.awaited())
                if self._order.borrowed:
                    self._order.leave(self._read_stream())

    def launch(self, kind: Hashable, function: str, *arguments: Any) -> None:
        """While `queueing`, on all ranks. Calls of one `kind` use the same links."""
        if kind in self._linked or self.peers.size == 1:
            self.issue(function, *arguments)
            return
        launch = functools.partial(_cann.call, function, *arguments)
        with _serial.together(self.peers, self._ordinal):
            _linking.first_call(self.peers, self._context, launch)
        self._linked.add(kind)

    def issue(self, function: str, *arguments: Any) -> None:
        """While `queueing`, for a call whose links exist."""
        with _serial.alone(self.peers, self._ordinal):
            _cann.call(function, *arguments)

    def synchronize(self) -> None:
        if self.closed or not self._current_stream:
            return
        with self._lock:
            self._progress.await_all()
        with self._reporting():
            current = self._read_stream()  # it launches a fused op that is in the task queue
            with _cann.current(self._context):
                self._order.drain(current, self.peers.check)

    def fault(self) -> CommError | None:
        with self._lock:
            self._readers += 1
            try:
                if code := self._error_code():
                    return self._failure(_cann.describe(code))
                return self._error or (self._timeout() if self._handles else None)
            finally:
                self._readers -= 1

    def abort(self) -> None:
        self._failed = True  # HCCL cannot end queued work
        self._replays.spoil()

    def close(self) -> None:
        atexit.unregister(self._finish)
        with self._lock:
            handles, self._handles = self._handles, {}
            # A reader here is a `fault` of this thread, which will go on after a signal handler.
            is_busy = self._failed or self._readers > 0
        self.closed, self.open_dispatch, self.lookups = True, None, {}
        if is_busy or not handles:  # destroying a busy communicator could block or crash
            return
        with contextlib.suppress(CannError), _cann.current(self._context):
            for comm in handles.values():
                _cann.call("HcclCommDestroy", comm)
            self._order.close()
            self._progress.close()
            self._replays.close()

    def _finish(self) -> None:
        if os.getpid() != self._process:  # a forked child inherits the handlers
            return
        try:
            self.synchronize()
        except CommError:
            self.abort()
        self.close()

    def _error_code(self) -> int:
        code = ctypes.c_int()
        for comm in [*self._handles.values()]:
            with contextlib.suppress(CannError):  # the 950 does not have this call
                _cann.call("HcclGetCommAsyncError", comm, ctypes.byref(code))
            if code.value:
                break
        return code.value

    def _timeout(self) -> CommError | None:
        try:
            with _cann.current(self._context):
                since = self._progress.stuck_since() or self._replays.stuck_since()
        except CannError as error:
            self._error = self._failure(error)
            return self._error
        if since and awake_seconds(time.monotonic() - since) > self.peers.timeout:
            return self.peers.timeout_error(self._waits.others)
        self._waits.note(since)
        return None

    def _read_stream(self) -> int:
        if stream := self._current_stream and self._current_stream():
            return stream
        raise CannError("the framework gave no stream, as an earlier op has failed")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except CannError as error:
            self._error = self._failure(error)
            self.peers.check()  # it meets this fault, and names a lost rank if that is the cause
            raise self._error from None

    def _failure(self, cause: object) -> CommError:
        return CommError(f"HCCL failed on rank {self.peers.names[self.peers.rank]}: {cause}")
