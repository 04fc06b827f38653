"""Groups of processes that no common launcher started."""

from __future__ import annotations

import errno
import secrets
import threading
import time
from collections.abc import Callable
from functools import partial

from .._contracts.arguments import integer, named
from .._contracts.errors import CommError, CommTimeoutError, PeerLostError, UnsupportedError
from .._contracts.network import Network, Rendezvous
from .._discovery.addresses import LocalAddress, TcpAddress, bindable, is_listening, parse
from .._discovery.lasting_store import LastingStore
from .._discovery.launchers import job_rank
from .._discovery.lookout import is_loopback
from .._discovery.roll_call import POLL_SECONDS, Roll, RollCall, at_store
from .._registry.plugins import registry
from .._system.clock import awake_since
from .._system.descriptors import fill_standard_streams
from .._system.interrupts import reraise_interrupt
from . import lifetime
from .forming import needs_network, require_size
from .group import Group
from .launched import free_port
from .timeouts import default_timeout, given_timeout

#: The first that is installed, whether or not it is imported: a Paddle job can meet a torch job.
_STORES = ("torch", "paddle")
_LASTING_PORT = "unicomm/lasting port"
_RETRY_SECONDS = 0.05
#: After a failed meeting rank 0 keeps the store so long, for the others to read the cause.
_LINGER_SECONDS = 0.5
_ANY_ADDRESS = "Give rank 0 an address of its own that the others can reach, or 0.0.0.0 for all."

#: Paddle numbers its Gloo groups by their store's port, and refuses a number that it has seen.
_used_ports: set[int] = set()


def connect(
    address: str,
    rank: int,
    size: int,
    *,
    timeout: float | None = None,
    deterministic: bool = False,
) -> Group:
    """Forms a group of processes that no common launcher started. Each of them calls it.

    They may arrive in any order. It works inside any launcher's job, and leaves the group of `init`
    alone. The address is free again when the call returns, even while the group lives.

    Args:
        address: "local://NAME" for processes of one user on one host. "tcp://HOST:PORT" for any
            hosts: rank 0 runs on HOST, and listens on that address alone. Its store is torch's if
            torch is installed, and else Paddle's. End the address with "?store=paddle" for that.
            Ranks with different stores never meet. Behind NAT, or where HOST resolves to a loopback
            address, give rank 0 its interface's address, or 0.0.0.0 for all.
        rank: This process's rank, from 0 to `size - 1`.
        size: The number of processes.
        timeout: As in `init`.
        deterministic: As in `init`.

    Returns:
        The new group.

    Raises:
        ValueError: The address is malformed, or `rank` is outside `size`.
        TypeError: An argument has the wrong type.
        MismatchError: Two processes claim one rank, or their sizes differ. A process that comes
            after the group has formed waits for the next one instead.
        CommError: On rank 0, if the port is taken or HOST is not its own.
        UnsupportedError: The store is not installed, or is Paddle's and HOST has no IPv4 address.
        CommTimeoutError: A rank never came. It is in `ranks`, but not in `job_ranks`, as only that
            process knows its number in its own job.

    Examples:
        >>> with uc.connect("local://weights", rank, size=2) as link:
        ...     uc.broadcast(np.full(2, 7 - rank), group=link)
        array([7, 7])
    """
    seconds = given_timeout("connect", timeout) or default_timeout("connect")
    try:
        where, rank, size = parse(address), integer("rank", rank), integer("size", size)
        if size < 1:
            raise ValueError(f"size must be at least 1, not {size}")
        if not 0 <= rank < size:
            raise ValueError(f"rank must be 0 to {size - 1}, not {rank}")
        require_size(size)
    except (TypeError, ValueError) as error:
        raise named("connect", error) from None

    group_at = partial(
        Group,
        rank=rank,
        size=size,
        timeout=seconds,
        deterministic=bool(deterministic),
        job_rank=job_rank(rank),
    )
    if size == 1:
        return group_at(secrets.token_hex(16))
    if isinstance(where, LocalAddress):
        return group_at(f"connect/{where.name}")
    fill_standard_streams()
    return _TcpMeeting(where, rank, size, seconds).form(group_at)


class _TcpMeeting:
    """The store at the address serves only to meet, so that the address can be used again.

    A group across hosts needs a store for as long as it lives, and gets one on another port of
    the same address.
    """

    def __init__(self, address: TcpAddress, rank: int, size: int, timeout: float) -> None:
        self._host, self._port = address.host, address.port
        self._rank, self._size, self._timeout = rank, size, timeout
        self._kind, self._store = _first_installed(address, rank, size)

    def form(self, group_at: Callable[..., Group]) -> Group:
        try:
            roll = self._call_roll() if self._rank == 0 else self._answer_roll()
            placement = lasting = None
            if any(roll.placement.hosts) or all(roll.notes):
                lasting = LastingStore(self._lasting_store())
                placement = roll.placement._replace(network=lasting)
            try:
                group = group_at(roll.key, placement=placement)
            finally:
                if lasting and lasting.holds_store:
                    lasting.close_when_idle()
            lifetime.keep_store_for(group._owner)
            free_port(group, self._store)
            return group
        except ConnectionError as error:
            reraise_interrupt(error)
            cause = f"rank 0's {self._kind} store at {self._host}:{self._port} failed: {error}"
            raise PeerLostError(f"connect: {cause}", [0]) from None
        finally:
            self._store.close()

    def _call_roll(self) -> Roll:
        given = self._host
        try:
            self._host, _ = bindable(given, self._port)
        except OSError as error:
            reraise_interrupt(error)
            message = (
                f"connect: rank 0 cannot listen on {given}, port {self._port}: {error.strerror}"
            )
            advice = f". {_ANY_ADDRESS}" * (error.errno == errno.EADDRNOTAVAIL)
            raise CommError(message + advice, [0]) from None
        self._store = self._open(self._port)
        try:
            return self._roll_call().attend()
        except CommError as error:
            reraise_interrupt(error)
            time.sleep(_LINGER_SECONDS)
            is_hidden = is_loopback(self._host) and not is_loopback(given)
            if is_hidden and isinstance(error, CommTimeoutError):
                hint = f"Here {given} is {self._host}, which no other host reaches. {_ANY_ADDRESS}"
                raise CommTimeoutError(f"{error}. {hint}", error.ranks) from None
            raise

    def _answer_roll(self) -> Roll:
        start = time.monotonic()
        while True:
            self._await_listener(self._timeout - awake_since(start))
            call = self._roll_call()
            try:
                return call.attend()
            except CommTimeoutError as error:
                reraise_interrupt(error)
                raise error if call.answered else self._unanswered() from None
            except ConnectionError as error:
                reraise_interrupt(error)
                if call.answered:
                    raise
            # That was the store of an earlier group at this address, or one of another kind.
            self._store.close()
            self._store = self._open(self._port)

    def _await_listener(self, seconds: float) -> None:
        def wait(over: threading.Event) -> None:
            while not over.wait(_RETRY_SECONDS) and not is_listening(self._host, self._port):
                pass

        try:
            at_store(wait, seconds, lambda: [0])
        except CommTimeoutError as error:
            reraise_interrupt(error)
            raise self._unanswered() from None

    def _unanswered(self) -> CommTimeoutError:
        return CommTimeoutError(
            f"rank 0 did not join within {self._timeout:g} s: no {self._kind} store at "
            f"{self._host}:{self._port} awaited this rank. All ranks need the same kind of store.",
            [0],
        )

    def _roll_call(self) -> RollCall:
        wants_network = needs_network(False, self._store.engine)
        return RollCall(self._store, self._rank, self._size, self._timeout, wants_network)

    def _lasting_store(self) -> Network:
        """Collective."""

        def hold(over: threading.Event) -> Network:
            while (port := bindable(self._host)[1]) in _used_ports:
                pass
            _used_ports.add(port)
            network = self._open(port)
            network.read(_LASTING_PORT)  # the first use opens it
            self._store.post(_LASTING_PORT, str(port).encode(), range(1, self._size))
            return network

        def find(over: threading.Event) -> Network:
            while not (port := self._store.read(_LASTING_PORT)):
                if over.wait(POLL_SECONDS):
                    raise self._unanswered()
            return self._open(int(port))

        return at_store(find if self._rank else hold, self._timeout, lambda: [0])

    def _open(self, port: int) -> Network:
        address = TcpAddress(self._host, port, self._kind)
        return _first_installed(address, self._rank, self._size)[1]


def _first_installed(address: TcpAddress, rank: int, size: int) -> tuple[str, Network]:
    kinds = [address.store] if address.store else _STORES
    for kind in kinds:
        where = Rendezvous(kind, rank, size, address.host, address.port)
        if network := registry().manager.hook.unicomm_store(rendezvous=where):
            return kind, network
    raise UnsupportedError(
        f"connect: this address needs the store of {' or '.join(kinds)}, which is not installed. "
        "On one host, 'local://NAME' needs none."
    )
