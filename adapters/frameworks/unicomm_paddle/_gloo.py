"""Reaches other hosts through Paddle's store and its Gloo.

That Gloo matches messages by a count that each group keeps, and its calls block. So each direction
of each pair of ranks gets a group of two and a thread, when it is first used.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from _unicomm_shared.abandoned import may_be_abandoned
from unicomm import CommError, PeerLostError, UnsupportedError
from unicomm.plugin import Channel, Message, Network, Rendezvous, Worker

from ._listening import at_address

_STORE_SECONDS = 1_000_000  # unicomm bounds each wait itself
_FIRST_GROUP = 1 << 20  # above the numbers of the program's own groups
_GROUPS_A_STORE = 1 << 14


def launched(rank: int) -> Network:
    """On the store of Paddle's own job. `rank` is this process's in the group."""
    master = os.environ.get("PADDLE_MASTER", "").strip() or os.environ["PADDLE_TRAINER_ENDPOINTS"]
    host, _, port = master.split(",")[0].strip().rpartition(":")

    def connect() -> Any:
        core.create_or_get_global_tcp_store()  # rank 0 holds it
        return _store(host, int(port))

    holds = os.environ.get("PADDLE_TRAINER_ID", "").strip() == "0"
    return _PaddleNetwork(rank, (host, int(port)), holds, connect)


def standalone(where: Rendezvous) -> Network:
    with contextlib.suppress(socket.gaierror):  # rank 0's name may not exist yet
        if all(found[0] != socket.AF_INET for found in socket.getaddrinfo(where.host, None)):
            raise UnsupportedError(
                f"connect: Paddle's store speaks only IPv4, and {where.host} is an IPv6 address. "
                "Give an IPv4 address, or use torch's store."
            )
    if "PADDLE_TRAINER_ID" not in os.environ:
        # Paddle's C++ makes no group without it. `os.environ`, which names the job, stays as it is.
        os.putenv("PADDLE_TRAINER_ID", "0")
    address, holds = (where.host, where.port), where.rank == 0
    return _PaddleNetwork(where.rank, address, holds, partial(_store, *address, holds))


def _raise_if_out_of_descriptors(error: Exception) -> None:
    """That is this rank's own fault, and no peer's or the network's."""
    if os.strerror(errno.EMFILE) in str(error):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) from error


def _store(host: str, port: int, holds: bool = False) -> Any:
    """A connection of one's own: Paddle's are not safe for threads to share."""
    if holds:
        return at_address(host, port, lambda *own: core.TCPStore(*own, True, 0, _STORE_SECONDS))
    return core.TCPStore(host, port, False, 0, _STORE_SECONDS)


def _free_address(master: tuple[str, int]) -> tuple[str, int]:
    """On the interface that leads to the job's store."""
    with socket.socket(type=socket.SOCK_DGRAM) as route, socket.socket() as probe:
        route.connect(master)  # sends nothing
        probe.bind((route.getsockname()[0], 0))
        host, port = probe.getsockname()
        return host, port


class _PaddleNetwork(Network):
    engine = "gloo"

    def __init__(
        self, rank: int, address: tuple[str, int], holds_store: bool, connect: Callable[[], Any]
    ) -> None:
        self.address, self.holds_store = address, holds_store
        self._rank, self._connect = rank, connect
        self._store: Any = None
        self._is_closed = False
        self._known: set[str] = set()
        self._lock = threading.Lock()

    def post(self, key: str, value: bytes, readers: Sequence[int]) -> None:
        with self._connected() as store:
            store.set(key, value)
            if key not in self._known:
                store.add(f"{key}?", 1)
                self._known.add(key)

    def read(self, key: str) -> bytes | None:
        with self._connected() as store:
            if key not in self._known and not store.add(f"{key}?", 0):  # `get` would wait
                return None
            self._known.add(key)
            return bytes(store.get(key))

    def channel(self, key: str, ranks: Sequence[int]) -> Channel:
        return _GlooChannel(self, key, ranks.index(self._rank))

    def close(self) -> None:
        self._is_closed, self._store = True, None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        with self._lock:
            try:
                store = self._store
                if store is None and not self._is_closed:
                    store = self._store = self._connect()
                if self._is_closed:  # perhaps while this thread was connecting
                    store = self._store = None
                    raise ConnectionError("the store has been closed")
                yield store
            except (RuntimeError, ValueError, OSError) as error:
                _raise_if_out_of_descriptors(error)
                raise ConnectionError(str(error).strip().partition("\n")[0]) from None


class _GlooChannel(Channel):
    def __init__(self, network: _PaddleNetwork, key: str, rank: int) -> None:
        self._network, self._key, self._rank = network, key, rank
        self._pipes: dict[tuple[int, int, int], _Pipe] = {}

    @may_be_abandoned()
    def transfer(
        self,
        lane: int,
        sends: Sequence[Message],
        recvs: Sequence[Message],
        tick: Callable[[], None],
    ) -> None:
        moves = [((self._rank, peer, lane), peer, data) for peer, data in sends]
        moves += (((peer, self._rank, lane), peer, data) for peer, data in recvs)
        # One at a time, as Paddle's table of groups has no lock; in order, so that no ring waits.
        for ends, peer in sorted({(ends, peer) for ends, peer, _ in moves}):
            if ends not in self._pipes:
                name = f"{self._key}/{ends}"
                self._pipes[ends] = _Pipe(self._network, name, peer, ends[0] == self._rank)
        pipes = self._pipes
        jobs = [
            pipes[ends].worker.submit(partial(pipes[ends].move, data)) for ends, _, data in moves
        ]
        for job in wait(jobs, return_when=FIRST_EXCEPTION).done:
            job.result()

    def close(self, stalled: bool) -> None:
        for pipe in list(self._pipes.values()):  # Paddle never frees the groups themselves
            pipe.worker.close()


class _Pipe:
    """Paddle's Gloo closes a connection after a wait of 30 s, so both ends then open another."""

    def __init__(self, network: _PaddleNetwork, name: str, peer: int, sends: bool) -> None:
        self._network, self._name, self._peer, self._sends = network, name, peer, sends
        self._generation = self._moved = 0
        self._group = self._connect()
        self.worker = Worker()

    @may_be_abandoned()
    def move(self, data: memoryview) -> None:
        tensor = paddle.from_dlpack(np.frombuffer(data, np.uint8))
        while True:
            try:
                if self._sends:
                    self._group.send(tensor, 1, True)
                else:
                    self._group.recv(tensor, 0, True)
            except RuntimeError as error:
                self._renew(str(error))
            else:
                self._moved += 1
                return

    def _renew(self, error: str) -> None:
        key, moved = f"{self._name}/{self._generation}/expired", str(self._moved).encode()
        try:
            if "TIMEOUT" in error:
                self._network.post(key, moved, ())
            # The other end posts only after it has closed the connection.
            found = next(filter(None, (self._network.read(key) for _ in range(4))), None)
        except ConnectionError:
            found = None
        if found != moved:
            raise PeerLostError(error, [self._peer])
        self._generation += 1
        self._group = self._connect()

    def _connect(self) -> Any:
        key = f"{self._name}/{self._generation}"
        try:
            # Every Gloo group of Paddle's writes the keys "0" and "1", so each needs its own store.
            shared = _store(*self._network.address)
            if self._sends:
                # A process may use several stores, and Paddle refuses a number that it has seen.
                first = _FIRST_GROUP + _GROUPS_A_STORE * self._network.address[1]
                number = first + shared.add("unicomm/groups", 1)
                address = _free_address(self._network.address)
                store = _store(*address, holds=True)
                shared.set(key, json.dumps([number, address]))
            else:
                number, address = json.loads(shared.get(key))
                store = _store(*address)
            return core.ProcessGroupGloo.create(store, int(not self._sends), 2, number)
        except (RuntimeError, ValueError) as error:
            _raise_if_out_of_descriptors(error)
            raise CommError(
                f"Gloo could not connect to rank {self._peer}: {error}. "
                "GLOO_SOCKET_IFNAME chooses the network interface.",
                [self._peer],
            ) from None
