"""Groups of ranks."""

from __future__ import annotations

import contextlib
import operator
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

from .._contracts.errors import (
    CommError,
    CommTimeoutError,
    PeerLostError,
    UnsupportedError,
    name_ranks,
)
from .._contracts.kernels import Cell, Kernels
from .._contracts.spec import CPU, Device
from .._discovery.host_sockets import HostSockets
from .._discovery.placement import Placement
from .._health.monitor import Monitor
from .._native import FastPath
from .._planning.capabilities import Capabilities, allowed_backends, local_capabilities
from .._planning.planner import Planner
from .._transport.peers import Peers
from .._transport.wire import Wire
from . import lifetime
from .message_locks import MessageLocks
from .survivors import regroup

MAX_RANKS = 256  # on one host
_MAX_RANKS_IN_ALL = 4096
_CALL_EXIT_SECONDS = 1.0


class Group:
    """Ranks that communicate. Get one from `init`, `adopt` or `Group.split`.

    Every rank makes the same calls in the same order. Calls from several threads take turns.
    """

    def __init__(
        self,
        key: str,
        rank: int,
        size: int,
        timeout: float,
        deterministic: bool,
        poll: Callable[[], None] = lambda: None,
        placement: Placement | None = None,
    ) -> None:
        if placement and not needs_network(any(placement.hosts), placement.network.engine):
            placement = None
        require_size(size)
        hosts = placement.hosts if placement else [0] * size
        if max(Counter(hosts).values()) > MAX_RANKS:
            raise ValueError(f"a group of {size} ranks may have at most {MAX_RANKS} on one host")
        self._rank, self._size = rank, size
        self._lock = threading.RLock()
        #: Why the group takes no more calls.
        self._ended: str | None = None
        self._is_inherited = False
        self._plans: dict[Hashable, Any] = {}
        #: The device that the group serves, by device type.
        self._devices: dict[str, Device] = {}
        self._stray_ids: dict[tuple[Kernels, bool], Cell] = {}
        #: Sends and receives so far, by op and peer.
        self._messages: Counter[tuple[str, int]] = Counter()
        self._message_locks = MessageLocks()
        self._pairs: dict[int, Planner] = {}
        self._placement = placement
        #: What `shrink` has put in this group's place.
        self._successor: Group | None = None
        self._wire: Wire | None = None
        offer = local_capabilities()
        near = [r for r, host in enumerate(hosts) if host == hosts[rank]]
        self._sockets = [
            sockets := HostSockets(f"{key}/{hosts[rank]}", near.index(rank), near, timeout, poll)
        ]
        with contextlib.ExitStack() as undo:
            undo.callback(sockets.close)
            monitor = self._monitor = Monitor(sockets, placement, f"unicomm/{key}")
            undo.callback(monitor.close)
            sockets.poll = monitor.check
            self._fast_path = FastPath(monitor.call_log, self._lock, monitor.reject)
            if placement:
                self._wire = Wire(f"unicomm/{key}/wire", placement, monitor)
                undo.callback(self._wire._close, True)
            undo.push(
                lambda kind, error, trace: monitor.abandon("set-up", error) if error else None
            )
            peers = Peers(sockets, monitor, list(range(size)), self._wire)
            holds = bool(placement and placement.network.holds_store)
            keys, wishes, capabilities, holders = zip(
                *peers.gather([secrets.token_hex(16), deterministic, offer, holds]), strict=True
            )
            self._key = keys[0]
            monitor.store_holder = holders.index(True) if any(holders) else None
            planner = self._planner = Planner(
                peers, monitor, Capabilities(capabilities), any(wishes)
            )
            planner.connect_all(CPU)
            if placement:
                on_host = Planner(
                    Peers(sockets, monitor, near), monitor, planner.capabilities, False
                )
                on_host.connect_all(CPU)
                planner.on_host = on_host if all(peers.gather(on_host.reaches(CPU))) else None
            undo.pop_all()
        lifetime.opened(self)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    def split(self, color: int | None, key: int | None = None) -> Group | None:
        """Collective: one new group for each color, ordered by `key` and then by rank."""

        def wish() -> list[Any]:
            return [
                None if color is None else integer("color", color),
                0 if key is None else integer("key", key),
            ]

        with self._turn("split", wish) as (mine, _):
            self._planner.peers._barrier()
            wishes = self._planner.peers.gather(wish())
            if mine is None:
                return None
            members = sorted((k, rank) for rank, (c, k) in enumerate(wishes) if c == mine)
            ranks = [rank for _, rank in members]
            try:
                return self._subgroup(f"{self._monitor.calls}/{mine}", ranks, self._watcher(ranks))
            except CommError as error:
                self._monitor.check()
                blamed = [ranks[rank] for rank in error.ranks]  # it counts in the new group
                message = (
                    f"split failed at {name_ranks(blamed or ranks)}. In the new group, {error}"
                )
                raise type(error)(message, blamed) from None

    def shrink(self) -> Group:
        """Collective among the survivors of a failure: a new group of them, in their old order.

        It closes this group and takes its place. A rank that a CommTimeoutError has named is not
        waited for, and one that does not call within the timeout is left out too.
        """
        with self._lock:
            self._require_open()
            monitor = self._monitor
            if any(monitor.hosts):
                raise UnsupportedError("shrink: the group spans several hosts; restart the job")
            with contextlib.suppress(CommError):
                monitor.check_peers()  # so that a lost rank, and not this call, is the cause
            failure = monitor.fail(CommError(f"rank {self.rank} has called shrink", [self.rank]))

            late = failure.ranks if isinstance(failure, CommTimeoutError) else []
            self._successor = regroup(monitor, late, self._subgroup)
            self._close()
            return self._successor

    def barrier(self) -> None:
        """Returns once every rank has called it. It does not wait for device work."""
        with self._turn("barrier"):
            self._planner.peers._barrier()

    def check(self) -> None:
        """Waits for the group's queued device work and raises its error, if any."""
        with self._lock:
            self._require_open()
            self._monitor.check()
            self._synchronize()
            if self._wire:
                self._wire._check()
            self._monitor.check()

    def abort(self, reason: str = "aborted the group") -> None:
        """Fails the group from any thread: every rank's waits end with PeerLostError."""
        if not self._is_inherited:
            self._monitor.fail_if_open(PeerLostError(f"rank {self.rank} {reason}", [self.rank]))

    def close(self) -> None:
        """Waits for queued work and frees the group. Ranks that need this one get an error."""
        locks = self._lock, *self._message_locks.each("send", "recv")
        if any(lock._is_owned() for lock in locks):  # type: ignore[attr-defined]
            # A signal handler has interrupted a call, which still uses the group's memory.
            self.abort("closed the group during a call")
        else:
            self._close()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<unicomm.Group rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: object) -> Group:
        return self  # a copied model keeps talking to the same ranks

    def _close(self) -> None:
        with self._lock:
            if self._ended:
                return
            self._ended = "the group is closed"
            lifetime.closed(self)
            self._message_locks.drain(self._monitor, CommError(self._ended))
            self._forget_plans()
            with contextlib.ExitStack() as steps:
                for sockets in self._sockets:
                    steps.callback(sockets.close)
                for planner in (self._planner, *self._pairs.values()):
                    steps.callback(planner.close)
                failure = self._monitor.failure()  # aborts device work if there is one
                if self._wire:  # after the monitor has said that this is no crash
                    steps.callback(self._wire._close, isinstance(failure, CommTimeoutError))
                steps.callback(self._monitor.close)
                with contextlib.suppress(CommError):
                    self._synchronize()
                    if self._wire:
                        self._wire._flush()

    def _close_at_exit(self) -> None:
        """Ends a daemon thread's call first. Left in a native wait, it would crash the exit."""
        with contextlib.ExitStack() as held:
            for lock in (self._lock, *self._message_locks.each("send")):
                if not lock.acquire(blocking=False):
                    self.abort("exited during a call")
                    if not lock.acquire(timeout=_CALL_EXIT_SECONDS):
                        return
                held.callback(lock.release)
            self._close()

    def _require_open(self) -> None:
        if self._ended:
            raise CommError(self._ended)

    def _forget_plans(self) -> None:
        self._plans.clear()
        self._fast_path.clear()

    def _synchronize(self) -> None:
        for planner in (self._planner, *self._pairs.values()):
            planner.synchronize()

    def _subgroup(self, name: str, ranks: list[int], poll: Callable[[], None]) -> Group:
        return Group(
            f"{self._key}/{name}",
            ranks.index(self.rank),
            len(ranks),
            self._monitor.timeout,
            self._planner.deterministic,
            poll,
            self._placement and self._placement.of(ranks),
        )

    def _latest(self) -> Group:
        return self._successor._latest() if self._successor else self

    @contextlib.contextmanager
    def _turn(self, op: str, check: Callable[[], Any] = lambda: None) -> Iterator[Any]:
        with self._lock:
            self._require_open()
            try:
                checked = check()
            except TypeError as error:
                self._monitor.refuse(op, error)
                raise TypeError(f"{op}: {error}") from None
            self._monitor.enter(f"{op}()")
            try:
                yield checked
            except BaseException as error:
                self._monitor.abandon(op, error)
                raise

    def _watcher(self, ranks: list[int]) -> Callable[[], None]:
        """A poll for the set-up among some ranks of this group, which notices their exit."""
        hosts, gone = self._monitor.hosts, list[int]()
        near = [rank for rank in ranks if hosts[rank] == hosts[self.rank]]

        def poll() -> None:
            gone[:] = self._monitor.watch(near, 0, gone)

        return poll

    def _pair(self, peer: int) -> Planner:
        """A planner for this rank and one other, which connects without the rest of the group."""
        if peer not in self._pairs:
            ranks = sorted((self.rank, peer))
            monitor = self._monitor
            if monitor.hosts[peer] == monitor.hosts[self.rank]:
                key, rank = f"{self._key}/{ranks}", ranks.index(self.rank)
                self._sockets.append(
                    HostSockets(key, rank, ranks, monitor.timeout, self._watcher(ranks))
                )
                peers = Peers(self._sockets[-1], monitor, ranks)
            else:
                peers = Peers(None, monitor, ranks, self._wire)
            self._pairs[peer] = Planner(peers, monitor, self._planner.capabilities, False)
        return self._pairs[peer]

    def _configure(self, timeout: float | None, deterministic: bool) -> None:
        with self._lock:
            if timeout is not None:
                self._monitor.timeout = self._sockets[0].timeout = timeout
            if deterministic and not self._planner.deterministic:
                self._planner.deterministic = True
                self._forget_plans()

    def _disown(self) -> None:
        """In a forked child, where the parent's locks may be held for ever."""
        self._lock, self._is_inherited = threading.RLock(), True
        self._ended = "the group belongs to the process that this one was forked from"
        self._forget_plans()
        for sockets in self._sockets:
            sockets.close()


def refuse(group: Group, op: str, message: str) -> NoReturn:
    """Raises ValueError for a call that a wrapper around the ops rejects.

    The call counts, so that no peer pairs its own with this rank's next one.
    """
    error = ValueError(f"{op}: {message}")
    with group._lock:
        if not group._ended:
            group._monitor.refuse(op, error)
    raise error


def require_size(size: int) -> None:
    if size > _MAX_RANKS_IN_ALL:
        raise ValueError(f"a group has at most {_MAX_RANKS_IN_ALL} ranks, not {size}")


def needs_network(spans_hosts: bool, engine: str) -> bool:
    """On one host too, if the user leaves CPU tensors no other way."""
    allowed = allowed_backends()
    return spans_hosts or (engine in allowed and "shm" not in allowed)


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
