from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from unicomm import CommError, UnsupportedError
from unicomm.plugin import Call, Connection, Device, Peers

from . import _cann
from ._cann import CannError

_TICK_SECONDS = 0.02
# A peer's death breaks HCCL's links first. This gives the group time to name the dead rank.
_ROOT_CAUSE_SECONDS = 0.3
_MIN_JOIN_SECONDS = 120.0  # HCCL's own minimum


class Communicator(Connection):
    """A group's HCCL communicators. It keeps work in the order of the calls, on any streams."""

    asynchronous = True

    def __init__(self, peers: Peers, device: Device) -> None:
        self.peers, self._ordinal = peers, device.ordinal
        self.closed = self._failed = False
        #: The fused MoE dispatch that still waits for its combine, if there is one.
        self.open_dispatch: Any = None
        self._handles: dict[str, int] = {}
        self._lock = threading.Lock()
        self._context = self._event = self._last = 0
        self._current_stream: Callable[[], int] = lambda: 0

        generations, chips = zip(*peers.gather([_cann.generation(), _cann.chip()]), strict=True)
        if None in generations or len(set(generations)) > 1:
            raise UnsupportedError(
                f"it needs NPUs of one generation, A2, A3 or 950, not {', '.join(sorted({*chips}))}"
            )
        self._join("main")
        # Handlers run last to first, so this one runs before the framework shuts the runtime down.
        atexit.register(self._finish)

    def name(self, purpose: str = "main") -> str:
        """What the vendor's fused ops call a communicator. Collective for a new purpose."""
        if purpose not in self._handles:
            self._join(purpose)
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
                    self._event = self._event or _cann.handle(
                        "aclrtCreateEventExWithFlag", _cann.EVENT_SYNC
                    )
                    _cann.call("aclrtRecordEvent", self._event, self._last)
                    _cann.call("aclrtStreamWaitEvent", stream, self._event)
                self._last = stream
                yield self._handles["main"], stream

    def synchronize(self) -> None:
        if self.closed or not self._last:
            return
        busy, pause = ctypes.c_int(), 1e-5
        with self._reporting():
            self._read_stream()  # a fused op may still be in the task queue
            with _cann.current(self._context):
                while True:
                    _cann.call("aclrtStreamQuery", self._last, ctypes.byref(busy))
                    if not busy.value:
                        return
                    self.peers.check()
                    time.sleep(pause := min(2 * pause, 1e-3))

    def fault(self) -> CommError | None:
        code = ctypes.c_int()
        with self._lock:
            for comm in self._handles.values():
                with contextlib.suppress(CannError):  # the 950 does not have this call
                    _cann.call("HcclGetCommAsyncError", comm, ctypes.byref(code))
                if code.value:
                    return self._failure(_cann.describe(code.value))
        return None

    def abort(self) -> None:
        self._failed = True  # HCCL cannot end queued work

    def close(self) -> None:
        atexit.unregister(self._finish)
        with self._lock:
            handles, self._handles = self._handles, {}
        self.closed, self.open_dispatch = True, None
        if self._failed or not handles:  # destroying a busy communicator could block or crash
            return
        with contextlib.suppress(CannError), _cann.current(self._context):
            for comm in handles.values():
                _cann.call("HcclCommDestroy", comm)
            if self._event:
                _cann.call("aclrtDestroyEvent", self._event)

    def _finish(self) -> None:
        try:
            self.synchronize()
        except CommError:
            self.abort()
        self.close()

    def _read_stream(self) -> int:
        if stream := self._current_stream():
            return stream
        raise CannError("the framework gave no stream, as an earlier op has failed")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except CannError as error:
            time.sleep(_ROOT_CAUSE_SECONDS)
            self.peers.check()
            raise self._failure(error) from None

    def _failure(self, cause: object) -> CommError:
        return CommError(f"HCCL failed on rank {self.peers.names[self.peers.rank]}: {cause}")

    def _join(self, purpose: str) -> None:
        peers, comm = self.peers, ctypes.c_void_p()
        root = ctypes.create_string_buffer(_cann.ROOT_INFO_BYTES)
        self._set_up(lambda: _cann.call("HcclGetRootInfo", root) if peers.rank == 0 else None)
        root.raw = bytes.fromhex(peers.gather(root.raw.hex() if peers.rank == 0 else None)[0])
        arguments = peers.size, root, peers.rank, ctypes.byref(comm)
        self._set_up(lambda: _cann.call("HcclCommInitRootInfo", *arguments))
        with self._lock:
            self._handles[purpose] = comm.value or 0

    def _set_up(self, work: Callable[[], None]) -> None:
        """Collective. The work runs in a thread, as HCCL would wait minutes for a dead rank."""
        future: Future[str | None] = Future()

        def run() -> None:
            try:
                if not self._context:
                    _cann.call("aclrtSetDevice", self._ordinal)
                    self._context = _cann.handle("aclrtGetCurrentContext")
                with _cann.current(self._context):
                    work()
                future.set_result(None)
            except CannError as error:
                future.set_result(f"HCCL could not connect: {error}")

        threading.Thread(target=run, name="unicomm-hccl", daemon=True).start()
        peers, start = self.peers, time.monotonic()
        while not wait([future], _TICK_SECONDS).done:
            peers.check()
            if time.monotonic() - start > max(peers.timeout, _MIN_JOIN_SECONDS):
                raise peers.timeout_error([r for r in range(peers.size) if r != peers.rank])
        peers.agree(future.result())
