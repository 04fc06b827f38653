from __future__ import annotations

import os
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from typing import Any

from mpi4py import MPI
from mpi4py.run import set_abort_status

from unicomm import PeerLostError, UnsupportedError
from unicomm.plugin import Channel, Message, Network

_TICK_SECONDS = 0.02
_SPIN_SECONDS = 1.0  # MPI moves data only while it is called, so a wait may sleep only when idle
_FAREWELL_SECONDS = 1.0
_FAREWELL = "farewell"
_MAX_TAG = 32767  # the least that MPI promises

#: Requests that were given up, with their buffers.
_abandoned: list[Any] = []


class MpiNetwork(Network):
    """MPI has no store, so a value is sent to each of its readers.

    A send to a rank that is in MPI_Finalize can block for ever, and with it every other MPI call
    of the sender. So a rank says farewell first, and stays until that must have arrived.
    """

    engine = "mpi"

    def __init__(self, comm: Any) -> None:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise UnsupportedError("a group across hosts needs MPI with MPI_THREAD_MULTIPLE")
        self._board, self._parent = comm.Dup(), comm.Dup()
        self._values: dict[str, bytes] = {}
        self._posting: list[Any] = []
        self._lock = threading.RLock()
        self._departed: set[int] = set()
        self._collected = time.monotonic()
        self._left = self.stalled = False
        Finalize(None, self._leave, exitpriority=-1)  # after unicomm has closed its groups
        # This runs if the program finalizes MPI itself.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), True)

    def post(self, key: str, value: bytes, readers: Sequence[int]) -> None:
        with self._lock:
            self._collect()
            self._values[key], letter = value, key.encode() + b"\0" + value
            self._posting = [request for request in self._posting if not request.Test()]
            self._posting += (
                self._board.Isend(letter, reader) for reader in {*readers} - self._departed
            )

    def read(self, key: str) -> bytes | None:
        with self._lock:
            self._collect()
            return self._values.get(key)

    def channel(self, key: str, ranks: Sequence[int]) -> Channel:
        everyone = self._parent.Get_group()
        group = everyone.Incl(list(ranks))
        comm = self._parent.Create_group(group, zlib.crc32(key.encode()) % _MAX_TAG)
        group.Free()
        everyone.Free()
        return _MpiChannel(self, comm, ranks)

    def has_departed(self, rank: int) -> bool:
        if time.monotonic() - self._collected > _FAREWELL_SECONDS / 4:
            with self._lock:
                self._collect()
        return rank in self._departed

    def _collect(self) -> None:
        if self._left:
            raise ConnectionError("MPI has been finalized")
        status, misses = MPI.Status(), 0
        while misses < 2:  # a first probe may only fetch what the second finds
            if message := self._board.Improbe(status=status):
                message.Recv(letter := bytearray(status.Get_count()))
                name, _, value = bytes(letter).partition(b"\0")
                self._values[name.decode()], misses = value, 0
                if name.decode() == _FAREWELL:
                    self._departed.add(status.source)
            else:
                misses += 1
        self._collected = time.monotonic()

    def _leave(self) -> None:
        if self._left or self.stalled:
            return
        with self._lock:
            others = set(range(self._board.size)) - {self._board.rank}
            self.post(_FAREWELL, b"", [*others])
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while others - self._departed and time.monotonic() < deadline:
                time.sleep(1e-3)
                self._collect()
            self._left = True


class _MpiChannel(Channel):
    blocks = False

    def __init__(self, network: MpiNetwork, comm: Any, ranks: Sequence[int]) -> None:
        self._network, self._comm, self._ranks = network, comm, ranks
        self._whole = True

    def transfer(
        self,
        lane: int,
        sends: Sequence[Message],
        recvs: Sequence[Message],
        tick: Callable[[], None],
    ) -> None:
        if lost := [peer for peer, _ in sends if self._network.has_departed(self._ranks[peer])]:
            raise PeerLostError("MPI has been finalized there", sorted(set(lost)))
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
            self._network.stalled = True
        elif self._whole and not MPI.Is_finalized():
            self._comm.Free()
