from __future__ import annotations

import os
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI
from mpi4py.run import set_abort_status

from unicomm import UnsupportedError
from unicomm.plugin import Channel, Message, Network

_TICK_SECONDS = 0.02
_SPIN_SECONDS = 1.0  # MPI moves data only while it is called, so a wait may sleep only when idle
_MAX_TAG = 32767  # the least that MPI promises

#: Requests that were given up, with their buffers.
_abandoned: list[Any] = []


class MpiNetwork(Network):
    """MPI has no store, so a value is sent to each of its readers."""

    engine = "mpi"

    def __init__(self, comm: Any) -> None:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise UnsupportedError("a group across hosts needs MPI with MPI_THREAD_MULTIPLE")
        self._board, self._parent = comm.Dup(), comm.Dup()
        self._values: dict[str, bytes] = {}
        self._posting: list[Any] = []
        self._lock = threading.Lock()

    def post(self, key: str, value: bytes, readers: Sequence[int]) -> None:
        with self._lock:
            self._require_mpi()
            self._values[key], letter = value, key.encode() + b"\0" + value
            self._posting = [request for request in self._posting if not request.Test()]
            self._posting += (self._board.Isend(letter, reader) for reader in readers)

    def read(self, key: str) -> bytes | None:
        with self._lock:
            self._require_mpi()
            status, misses = MPI.Status(), 0
            while misses < 2:  # a first probe may only fetch what the second finds
                if message := self._board.Improbe(status=status):
                    message.Recv(letter := bytearray(status.Get_count()))
                    name, _, value = bytes(letter).partition(b"\0")
                    self._values[name.decode()], misses = value, 0
                else:
                    misses += 1
            return self._values.get(key)

    def channel(self, key: str, ranks: Sequence[int]) -> Channel:
        everyone = self._parent.Get_group()
        group = everyone.Incl(list(ranks))
        comm = self._parent.Create_group(group, zlib.crc32(key.encode()) % _MAX_TAG)
        group.Free()
        everyone.Free()
        return _MpiChannel(comm)

    def _require_mpi(self) -> None:
        if MPI.Is_finalized():
            raise ConnectionError("MPI has been finalized")


class _MpiChannel(Channel):
    blocks = False

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._whole = True

    def transfer(
        self,
        lane: int,
        sends: Sequence[Message],
        recvs: Sequence[Message],
        tick: Callable[[], None],
    ) -> None:
        requests = [self._comm.Irecv([data, MPI.BYTE], peer, lane) for peer, data in recvs]
        requests += (self._comm.Isend([data, MPI.BYTE], peer, lane) for peer, data in sends)
        start = last_tick = time.monotonic()
        try:
            while not MPI.Request.Testall(requests):
                now = time.monotonic()
                if now - last_tick > _TICK_SECONDS:
                    last_tick = now
                    tick()
                time.sleep(1e-4) if now - start > _SPIN_SECONDS else os.sched_yield()
        except BaseException:
            for request in filter(None, requests[: len(recvs)]):
                request.Cancel()
            _abandoned.append(requests)
            self._whole = False
            raise

    def close(self, stalled: bool) -> None:
        if stalled:  # MPI_Finalize would wait for the stalled rank for ever
            set_abort_status(1)
        elif self._whole and not MPI.Is_finalized():
            self._comm.Free()
