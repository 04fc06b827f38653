from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from nccl.bindings import nccl

from unicomm import CommError, UnsupportedError
from unicomm.plugin import Device, Peers
from unicomm_cuda._streams import StreamConnection

_TICK_SECONDS = 0.02
# A peer's death breaks NCCL's sockets first. This gives the group time to name the dead rank.
_ROOT_CAUSE_SECONDS = 0.3
_ROOT_CAUSE_SECONDS_BETWEEN_HOSTS = 3.0
_ABORT_SECONDS = 5.0
_MIN_JOIN_SECONDS = 120.0  # set-up takes seconds even when every rank is there


class Communicator(StreamConnection):
    def __init__(self, peers: Peers, device: Device) -> None:
        super().__init__(peers, device)
        self._lock = threading.Lock()
        self._grace = _ROOT_CAUSE_SECONDS_BETWEEN_HOSTS if any(peers.hosts) else _ROOT_CAUSE_SECONDS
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
            time.sleep(self._grace)
            self.peers.check()
            raise self._failure(error) from error

    def fault(self) -> CommError | None:
        with self._lock:
            code = 0 if self._comm is None else nccl.comm_get_async_error(self._comm)
        if code in (nccl.Result.Success, nccl.Result.InProgress):
            return None
        return self._failure(nccl.get_error_string(code))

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
