from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from unicomm import CommError, UnsupportedError
from unicomm.plugin import Call, Connection, Device, Peers, awake_seconds

from . import _cann, _linking, _topology
from ._agreement import Agreements
from ._cann import CannError
from ._joining import join


class Communicator(Connection):
    """A group's HCCL communicators. It keeps work in the order of the calls, on any streams."""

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
        #: When the latest message was queued, until it is known to have arrived.
        self._message_since: float | None = None
        #: Reentrant, as a signal handler may call `fault` or `close` while its thread holds it.
        self._lock = threading.RLock()
        #: How many calls of `fault` are using the handles.
        self._readers = 0
        self._process = os.getpid()
        self._order_event = self._message_event = self._last = 0
        self._current_stream: Callable[[], int] = lambda: 0

        generations, chips = zip(*peers.gather([_cann.generation(), _cann.chip()]), strict=True)
        if None in generations or len(set(generations)) > 1:
            raise UnsupportedError(
                f"it needs NPUs of one generation, A2, A3 or 950, not {', '.join(sorted({*chips}))}"
            )
        comm, self._context = join(peers, self._ordinal)
        self._handles = {"main": comm}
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
    def queueing(self, call: Call) -> Iterator[tuple[int, int]]:
        """The HCCL handle and the current stream, for work to be queued at once.

        Reading the stream empties torch_npu's task queue. With a stream that was read earlier,
        HCCL could overtake the op that makes its input.
        """
        if self.closed:
            raise CommError("HCCL has been closed")
        self._current_stream = functools.partial(call.framework.stream, call.device)
        with self._reporting():
            stream = self._read_stream()
            with _cann.current(self._context):
                if self._last not in (0, stream):
                    self._follow_last(stream)
                self._last = stream
                yield self._handles["main"], stream

    def launch(self, kind: Hashable, function: str, *arguments: Any) -> None:
        """While `queueing`, on all ranks. Calls of one `kind` use the same links."""
        launch = functools.partial(_cann.call, function, *arguments)
        if self.is_linked(kind):
            launch()
        else:
            _linking.first_call(self.peers, self._context, launch)
            self._linked.add(kind)

    def is_linked(self, kind: Hashable) -> bool:
        return kind in self._linked or self.peers.size == 1

    def watch_message(self) -> None:
        """While `queueing`. A message is none of the group's calls, so only `fault` can time it."""
        if _cann.is_capturing(self._last):
            return
        with self._lock:
            self._message_event = self._record(self._message_event)
            self._message_since = time.monotonic()

    def synchronize(self) -> None:
        if self.closed or not self._last:
            return
        with self._reporting():
            # This launches a fused op that is still in the task queue. And a replayed graph is on
            # the current stream, not on the one that captured it.
            current = self._read_stream()
            with _cann.current(self._context):
                for stream in {self._last, current}:
                    if not _cann.is_capturing(stream):
                        self._drain(stream)

    def fault(self) -> CommError | None:
        with self._lock:
            self._readers += 1
            try:
                if code := self._error_code():
                    return self._failure(_cann.describe(code))
                is_late = bool(self._handles) and self._has_overdue_message()
            finally:
                self._readers -= 1
        return self._error or (self.peers.timeout_error([1 - self.peers.rank]) if is_late else None)

    def abort(self) -> None:
        self._failed = True  # HCCL cannot end queued work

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
            for event in filter(None, (self._order_event, self._message_event)):
                _cann.call("aclrtDestroyEvent", event)

    def _finish(self) -> None:
        if os.getpid() != self._process:  # a forked child inherits the handlers
            return
        try:
            self.synchronize()
        except CommError:
            self.abort()
        self.close()

    def _drain(self, stream: int) -> None:
        busy, pause = ctypes.c_int(), 1e-5
        while True:
            _cann.call("aclrtStreamQuery", stream, ctypes.byref(busy))
            if not busy.value:
                break
            self.peers.check()
            time.sleep(pause := min(2 * pause, 1e-3))
        _cann.call("aclrtSynchronizeStream", stream)  # to the query, failed work is complete

    def _follow_last(self, stream: int) -> None:
        """An event cannot cross into or out of a capture. There the caller orders the work."""
        if _cann.is_capturing(self._last) == _cann.is_capturing(stream):
            self._order_event = self._record(self._order_event)
            _cann.call("aclrtStreamWaitEvent", stream, self._order_event)

    def _record(self, event: int) -> int:
        """Marks the end of the latest stream, with a new event if given 0."""
        event = event or _cann.handle("aclrtCreateEventExWithFlag", _cann.EVENT_SYNC)
        _cann.call("aclrtRecordEvent", event, self._last)
        return event

    def _error_code(self) -> int:
        code = ctypes.c_int()
        for comm in [*self._handles.values()]:
            with contextlib.suppress(CannError):  # the 950 does not have this call
                _cann.call("HcclGetCommAsyncError", comm, ctypes.byref(code))
            if code.value:
                break
        return code.value

    def _has_overdue_message(self) -> bool:
        since, done = self._message_since, ctypes.c_int()
        if since is None or awake_seconds(time.monotonic() - since) < self.peers.timeout:
            return False
        try:
            with _cann.current(self._context):
                _cann.call("aclrtQueryEventStatus", self._message_event, ctypes.byref(done))
        except CannError as error:
            self._error = self._failure(error)
        if done.value:
            self._message_since = None
        return not done.value

    def _read_stream(self) -> int:
        if stream := self._current_stream():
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
