"""Reaches other hosts through torch's store and a Gloo process group of unicomm's own."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from _unicomm_shared.abandoned import may_be_abandoned
from unicomm import CommError, PeerLostError
from unicomm.plugin import Channel, Message, Network, Rendezvous, reraise_interrupt

from ._connections import connections_to
from ._sockets import withheld_from_children

_FOR_EVER = timedelta(days=3650)  # unicomm bounds each wait itself
_UNUSED_TAG = 1 << 20
#: Beside a socket for each peer: Gloo's listener, poller and pipe, and some for the rest of set-up.
_OTHER_DESCRIPTORS = 12


def launched(where: Rendezvous) -> Network:
    # torchrun's agent holds no store for a job at another port, such as an outer srun's.
    is_torchruns = os.environ.get("MASTER_PORT", "").strip() == str(where.port)
    holds = _holds_store(where.rank) if is_torchruns else where.rank == 0
    return _TorchNetwork(where.rank, holds, lambda: _store(where, holds, multi_tenant=True))


def standalone(where: Rendezvous) -> Network:
    """It listens only on the address given, and Gloo only on the one that leads there."""
    family = socket.AF_INET6 if ":" in where.host else socket.AF_INET

    def connect() -> Any:
        if where.rank != 0:
            return _store(where, False)
        listener = socket.create_server((where.host, where.port), family=family)
        return _store(where, True, master_listen_fd=listener.detach())

    return _TorchNetwork(where.rank, where.rank == 0, connect, where)


def _store(where: Rendezvous, holds: bool, **options: Any) -> Any:
    day = timedelta(days=1)
    return dist.TCPStore(
        where.host, where.port, is_master=holds, timeout=day, wait_for_workers=False, **options
    )


def _gloo_options(toward: Rendezvous | None) -> Any:
    """What stands for the timeout in the arguments of Gloo's process group."""
    if toward is None or os.environ.get("GLOO_SOCKET_IFNAME") or toward.host in ("0.0.0.0", "::"):
        return _FOR_EVER
    found = socket.getaddrinfo(toward.host, toward.port, type=socket.SOCK_DGRAM)
    family, kind, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family, kind) as route:
        route.connect(address)  # sends nothing
        device = dist.ProcessGroupGloo.create_device(hostname=route.getsockname()[0])
    options = dist.ProcessGroupGloo._Options()
    options._devices, options._timeout = [device], _FOR_EVER
    return options


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads that start inside it preempt no other when they wake.

    Gloo's spins on a lock that a sender holds: for a whole time slice, if it took that one's core.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    with contextlib.suppress(OSError):  # a sandbox may know one policy only
        if policy == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, priority)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            os.sched_setscheduler(0, policy, priority)


def adopted(group: Any) -> Network:
    store = dist.distributed_c10d._get_process_group_store(group)
    return beside(store, group.rank(), dist.get_rank())


def beside(store: Any, rank: int, job_rank: int) -> Network:
    """On the store of a process group. It keeps only what lies beneath the prefixes.

    The end of torch's own Python object is the sign that the group has been destroyed.
    """
    connections = connections_to(store)
    return _TorchNetwork(rank, _holds_store(job_rank), connections.shared, idle=connections.idle)


def _holds_store(rank: int) -> bool:
    """torchrun's agent does. Else rank 0 does, and shares it with init_process_group."""
    return rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


class _TorchNetwork(Network):
    engine = "gloo"

    def __init__(
        self,
        rank: int,
        holds_store: bool,
        connect: Callable[[], Any],
        toward: Rendezvous | None = None,
        idle: list[Any] | None = None,
    ) -> None:
        self._toward = toward
        #: Gloo's waits block a connection. It keeps that for ever, but has no more use for it.
        self._idle = [] if idle is None else idle
        self._rank, self.holds_store, self._connect = rank, holds_store, connect
        self._store: Any = None
        self._is_closed = False
        self._lock = threading.Lock()

    def post(self, key: str, value: bytes, readers: Sequence[int]) -> None:
        with self._connected() as store:
            store.set(key, value)

    def read(self, key: str) -> bytes | None:
        with self._connected() as store:
            return store.get(key) if store.check([key]) else None

    @may_be_abandoned()
    def channel(self, key: str, ranks: Sequence[int]) -> Channel:
        rank = ranks.index(self._rank)
        _require_descriptors(len(ranks))
        try:
            with self._connected() as store:
                try:
                    own = self._idle.pop()
                except IndexError:
                    own = store.clone()
            with withheld_from_children(), _starting_patient_threads():
                options = _gloo_options(self._toward)
                group = dist.ProcessGroupGloo(dist.PrefixStore(key, own), rank, len(ranks), options)
        except (RuntimeError, ConnectionError) as error:
            _raise_if_out_of_descriptors(error)
            raise CommError(
                f"Gloo could not connect rank {rank}: {error}. "
                "GLOO_SOCKET_IFNAME chooses the network interface."
            ) from None
        self._idle.append(own)
        return _GlooChannel(group)

    def close(self) -> None:
        self._is_closed, self._store, self._idle = True, None, []

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            with self._lock:
                if self._store is None and not self._is_closed:
                    self._store = self._connect()
                store = self._store
                if self._is_closed:  # perhaps while this thread was connecting
                    store = self._store = None
                    raise ConnectionError("the store has been closed")
            yield store
        except dist.DistError as error:
            _raise_if_out_of_descriptors(error)
            raise ConnectionError(str(error).partition("\n")[0]) from None


def _require_descriptors(size: int) -> None:
    """Gloo aborts the process if it cannot accept a peer."""
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1
    needed = interfaces * (size + _OTHER_DESCRIPTORS)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (used := len(os.listdir("/proc/self/fd"))) + needed > limit:
        raise OSError(
            errno.EMFILE,
            f"{os.strerror(errno.EMFILE)}: a group of {size} ranks across hosts needs {needed} "
            f"descriptors, and {used} of the limit of {limit} are in use. Close other groups, or "
            "raise the hard limit (ulimit -Hn)",
        )


def _raise_if_out_of_descriptors(error: Exception) -> None:
    """That is this rank's own fault, and no peer's or the network's."""
    if os.strerror(errno.EMFILE).lower() in str(error).lower():
        raise OSError(errno.EMFILE, str(error).partition("\n")[0]) from None


class _GlooChannel(Channel):
    def __init__(self, group: Any) -> None:
        self._group = group
        self._byte = torch.frombuffer(bytearray(1), dtype=torch.uint8)  # real under a fake mode

    def transfer(
        self,
        lane: int,
        sends: Sequence[Message],
        recvs: Sequence[Message],
        tick: Callable[[], None],
    ) -> None:
        works, peer = [], -1
        try:
            # A peer sends once it has heard of the receive. Behind this rank's own data, that word
            # would come so late that the two directions took turns.
            for start, messages in ((self._group.recv, recvs), (self._group.send, sends)):
                for peer, data in messages:
                    tensor = torch.frombuffer(data, dtype=torch.uint8)
                    works.append((peer, start([tensor], peer, lane)))
            for peer, work in works:  # noqa: B007
                work.wait()
        except RuntimeError as error:
            raise PeerLostError(str(error), [peer]) from None

    def is_broken(self, peer: int) -> bool:
        try:
            self._group.recv([self._byte], peer, _UNUSED_TAG)  # refused once the socket has closed
        except RuntimeError as error:
            reraise_interrupt(error)
            return True
        return False

    def close(self, stalled: bool) -> None:
        # Gloo has no abort, but a timeout closes every connection and ends every wait.
        for peer in set(range(self._group.size())) - {self._group.rank()}:
            try:
                self._group.recv([self._byte], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
            except RuntimeError as error:
                reraise_interrupt(error)
