from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from nccl.bindings import nccl

from _unicomm_gpu.streams import Mark, StreamConnection, capture_of
from unicomm import CommError, UnsupportedError
from unicomm.plugin import Device, Peers

_TICK_SECONDS = 0.02
_ABORT_SECONDS = 5.0
_MIN_JOIN_SECONDS = 120.0  # set-up takes seconds even when every rank is there


class Communicator(StreamConnection):
    def __init__(self, peers: Peers, device: Device) -> None:
        super().__init__(peers, device)
        self._lock = threading.Lock()
        self._error: CommError | None = None
        #: The latest message: when it began, its partner, and its end once it is queued.
        self._message: tuple[float, int, Mark | None] | None = None
        self._aborting: Future[None] | None = None
        mine = bytes(nccl.get_unique_id()).hex() if peers.rank == 0 else None
        identity = bytearray.fromhex(peers.gather(mine)[0])
        joining = self._in_background(
            lambda: nccl.comm_init_rank_scalable(peers.size, peers.rank, 1, identity, 0)
        )
        start = time.monotonic()
        while not wait([joining], _TICK_SECONDS).done:
            peers.check()
            if time.monotonic() - start > max(peers.timeout, _MIN_JOIN_SECONDS):
                raise peers.timeout_error([r for r in range(peers.size) if r != peers.rank])
        error = joining.exception()
        self._comm = None if error else joining.result()
        try:
            peers.agree(
                f"NCCL could not connect: {error}; NCCL_DEBUG=WARN says why" if error else None
            )
        except UnsupportedError:
            self.abort()
            raise

    @contextlib.contextmanager
    def calling(self) -> Iterator[Any]:
        """The NCCL handle, with the device current and NCCL's errors made unicomm's."""
        comm = self._comm
        try:
            if comm is None:
                raise CommError("NCCL has been aborted")
            with self.gpu:
                yield comm
        except nccl.NCCLError as error:
            self._error = self._failure(error)
            self.peers.check()  # it meets this fault, and names a lost rank if that is the cause
            raise self._error from error

    @contextlib.contextmanager
    def timing_message(self, peer: int, stream: int) -> Iterator[None]:
        """While `calling`. A message is none of the group's calls, so only `fault` can time it."""
        start = time.monotonic()
        earlier, self._message = self._message, (start, peer, None)  # NCCL may wait to connect
        yield
        self._message = earlier if capture_of(stream) else (start, peer, Mark(stream))

    def fault(self) -> CommError | None:
        with self._lock:
            code = 0 if self._comm is None else nccl.comm_get_async_error(self._comm)
        if code not in (nccl.Result.Success, nccl.Result.InProgress):
            return self._failure(nccl.get_error_string(code))
        return self._error or self._overdue_message()

    def abort(self) -> None:
        with self._lock:
            comm, self._comm = self._comm, None
        if comm is not None:
            self._aborting = self._in_background(lambda: nccl.comm_abort(comm))

    def close(self) -> None:
        # Destroying would wait for every peer to do the same. The group's work has ended, so an
        # abort loses nothing. It waits for any graph that captured NCCL, so it is not waited out.
        self.abort()
        if self._aborting is not None:
            wait([self._aborting], _ABORT_SECONDS)

    def _overdue_message(self) -> CommError | None:
        if (message := self._message) is None or self._comm is None:
            return None
        start, peer, end = message
        if time.monotonic() - start < self.peers.timeout:
            return None
        with self.gpu:
            return self.peers.timeout_error([peer]) if end is None or end.is_pending() else None

    def _failure(self, cause: object) -> CommError:
        return CommError(f"NCCL failed on rank {self.peers.names[self.peers.rank]}: {cause}")

    def _in_background(self, work: Callable[[], Any]) -> Future[Any]:
        """For NCCL calls that can block for ever."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                with self.gpu:
                    future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        try:
            threading.Thread(target=run, name="unicomm-nccl", daemon=True).start()
        except RuntimeError as error:  # the interpreter is shutting down, which frees NCCL too
            future.set_exception(error)
        return future
