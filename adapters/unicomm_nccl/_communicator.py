from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nccl.bindings import nccl

from _unicomm_gpu.streams import Mark, StreamConnection, capture_of
from unicomm import CommError, UnsupportedError
from unicomm.plugin import Device, Outcome, Peers, awake_seconds, reraise_interrupt

_TICK_SECONDS = 0.02
_ABORT_SECONDS = 5.0
_MIN_JOIN_SECONDS = 120.0  # set-up takes seconds even when every rank is there
_SENDS_WAIT = (
    "A send of this rank is still waiting. On a device a send waits for its recv, "
    "so two ranks must not both send first."
)


class _Message(NamedTuple):
    start: float
    peer: int
    #: None until it is queued: NCCL may wait to connect.
    end: Mark | None = None

    def is_pending(self) -> bool:
        return self.end is None or self.end.is_pending()


class Communicator(StreamConnection):
    def __init__(self, peers: Peers, device: Device) -> None:
        super().__init__(peers, device)
        #: Keeps the handle alive while `fault` uses it. A signal handler may take it again.
        self._lock = threading.RLock()
        self._error: CommError | None = None
        #: The latest message, and the latest that was a send.
        self._message: _Message | None = None
        self._send: _Message | None = None
        self._is_aborted = False
        self._aborting: Outcome[None] | None = None
        mine = bytes(nccl.get_unique_id()).hex() if peers.rank == 0 else None
        identity = bytearray.fromhex(peers.gather(mine)[0])
        joining = self._in_background(
            lambda: nccl.comm_init_rank_scalable(peers.size, peers.rank, 1, identity, 0)
        )
        start = time.monotonic()
        while not joining.wait(_TICK_SECONDS):
            peers.check()
            if awake_seconds(time.monotonic() - start) > max(peers.timeout, _MIN_JOIN_SECONDS):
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
            if comm is None or self._is_aborted:
                raise CommError("NCCL has been aborted")
            with self.gpu:
                yield comm
        except nccl.NCCLError as error:
            self._error = self._failure(error)
            self.peers.check()  # it meets this fault, and names a lost rank if that is the cause
            raise self._error from error

    @contextlib.contextmanager
    def timing_message(self, op: str, peer: int, stream: int) -> Iterator[None]:
        """While `calling`. A message is none of the group's calls, so only `fault` can time it."""
        earlier = self._message, self._send
        self._remember(op, message := _Message(time.monotonic(), peer))
        yield
        if capture_of(stream):
            self._message, self._send = earlier
        else:
            self._remember(op, message._replace(end=Mark(stream)))

    def fault(self) -> CommError | None:
        with self._lock:
            comm = None if self._is_aborted else self._comm
            code = 0 if comm is None else nccl.comm_get_async_error(comm)
        if code not in (nccl.Result.Success, nccl.Result.InProgress):
            return self._failure(nccl.get_error_string(code))
        return self._error or self._overdue_message()

    def abort(self) -> None:
        with self._lock:
            self._is_aborted = True
            if self._aborting is None:
                self._aborting = self._in_background(self._free_handle)

    def close(self) -> None:
        # Destroying would wait for every peer to do the same. The group's work has ended, so an
        # abort loses nothing. It waits for any graph that captured NCCL, so it is not waited out.
        self.abort()
        if self._aborting is not None:
            self._aborting.wait(_ABORT_SECONDS)

    def _free_handle(self) -> None:
        """On another thread, which waits for a `fault` that a signal handler has interrupted."""
        with self._lock:
            comm, self._comm = self._comm, None
        if comm is not None:
            nccl.comm_abort(comm)

    def _remember(self, op: str, message: _Message) -> None:
        self._message = message
        if op == "send":
            self._send = message

    def _overdue_message(self) -> CommError | None:
        message, send = self._message, self._send
        if message is None or self._is_aborted:
            return None
        if awake_seconds(time.monotonic() - message.start) < self.peers.timeout:
            return None
        with self.gpu:
            if not message.is_pending():
                return None
            error = self.peers.timeout_error([message.peer])
            if send is not None and send.is_pending():
                return type(error)(f"{error}\n{_SENDS_WAIT}", error.ranks)
        return error

    def _failure(self, cause: object) -> CommError:
        return CommError(f"NCCL failed on rank {self.peers.names[self.peers.rank]}: {cause}")

    def _in_background(self, work: Callable[[], Any]) -> Outcome[Any]:
        """For NCCL calls that can block for ever."""
        outcome: Outcome[Any] = Outcome()

        def run() -> None:
            try:
                with self.gpu:
                    outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        try:
            threading.Thread(target=run, name="unicomm-nccl", daemon=True).start()
        except RuntimeError as error:  # the interpreter is shutting down, which frees NCCL too
            reraise_interrupt(error)
            outcome.set_exception(error)
        return outcome
