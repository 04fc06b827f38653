"""Unix sockets from rank 0 to each other rank of a host. They carry set-up, never tensors.

No socket blocks. Every wait goes in ticks, so that it ends when the group fails, even in the middle
of a message, and does not count the time for which the job was suspended.
"""

from __future__ import annotations

import contextlib
import errno
import json
import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from .._contracts import errors
from .._contracts.errors import CommError, MismatchError, PeerLostError, name_ranks
from .._system.clock import awake_since
from .._system.descriptors import fill_standard_streams
from .._system.interrupts import ignoring, is_interrupt
from .listeners import dial, is_own_user, listen

_LENGTH = struct.Struct("I")
_MAX_MESSAGE_BYTES = 16 << 20
_MAX_CAUSE_CHARACTERS = 1000
_TICK_SECONDS = 0.02
# Only rank 0 knows who is missing, so the others give it time to say so.
_GRACE_SECONDS = 2.0
#: Stands for a process that has connected but is not, or not yet, admitted as a rank.
_NEWCOMER = -1

#: One tick of a wait, which it may end by raising. It gets the missing ranks, and its seconds.
Poll = Callable[[list[int], float], None]


class HostSockets:
    """Joins the `size` processes of this user on this host that pass the same `key`.

    `names` are the numbers by which errors and `poll` know the ranks. `families` are as in `Job`.
    """

    def __init__(
        self,
        key: str,
        rank: int,
        names: Sequence[int],
        timeout: float,
        poll: Poll,
        families: Collection[int] = (),
    ) -> None:
        self.key, self.rank, self.size = key, rank, len(names)
        self.timeout, self.poll = timeout, poll
        self.names = names
        #: Whether they stay open from one use to the next.
        self.are_kept = True
        self._families = families
        self._sockets: dict[int, socket.socket] = {}
        #: The peers that may have been sent part of a message, and would misread another.
        self._half_told: set[int] = set()
        self._releases = 0
        try:
            with self._announcing_errors():
                self._join()
        except BaseException:
            self.close()
            raise

    def gather(self, value: Any) -> list[Any]:
        """Collective: every rank's JSON value."""
        with self._announcing_errors():
            self._join()
            if self.rank != 0:
                self._send(0, value)
                values: list[Any] = self._receive(0)
                return values
            received = {0: json.loads(json.dumps(value))}
            for _ in self._until(lambda: self._sockets.keys() - received.keys()):
                for peer in self._readable(self._sockets.keys() - received.keys()):
                    received[peer] = self._receive(peer)
            values = [received[rank] for rank in range(self.size)]
            for peer in self._sockets:
                self._send(peer, values)
            return values

    def share_file(self, nbytes: int) -> int:
        """Collective: a descriptor of one anonymous, zeroed file."""
        with self._announcing_errors(), contextlib.ExitStack() as closing:
            self._join()  # first, or nobody would hear of an error
            fill_standard_streams()
            if self.rank != 0:
                return self.share_descriptor(0, None)
            closing.callback(os.close, descriptor := os.memfd_create("unicomm"))
            os.ftruncate(descriptor, nbytes)
            return self.share_descriptor(0, descriptor)

    def share_descriptor(self, owner: int, descriptor: int | None) -> int:
        """Collective: a new descriptor for the one that rank `owner` passes."""
        with self._announcing_errors():
            self._join()
            if self.rank != 0:
                if descriptor is not None:
                    self._send_descriptor(0, descriptor)
                return self._receive_descriptor(0)
            with contextlib.ExitStack() as undo:
                copy = self._receive_descriptor(owner) if descriptor is None else os.dup(descriptor)
                undo.callback(os.close, copy)
                for peer in self._sockets:
                    self._send_descriptor(peer, copy)
                undo.pop_all()
            return copy

    def share_memory(self, nbytes: int) -> mmap.mmap:
        descriptor = self.share_file(nbytes)
        try:
            with self._announcing_errors():
                return mmap.mmap(descriptor, nbytes)
        finally:
            os.close(descriptor)

    def announce(self, error: BaseException) -> None:
        """Tells the peers why this rank takes no further part. It does not wait."""
        if not isinstance(error, CommError) or is_interrupt(error):
            name = self.names[self.rank]
            cause = f"rank {name} left set-up with {type(error).__name__}: {error}"
            error = PeerLostError(cause[:_MAX_CAUSE_CHARACTERS], [name])
        message = _framed({"error": errors.encode(error)})
        for peer, channel in list(self._sockets.items()):
            with ignoring(OSError):
                if peer not in self._half_told:
                    channel.send(message, socket.MSG_NOSIGNAL)
            with ignoring(OSError):
                channel.shutdown(socket.SHUT_WR)

    def release(self) -> None:
        """Collective: closes the sockets until they are needed again. It does not wait.

        Rank 0 would otherwise hold one for every other rank of every group. Two ranks keep theirs.
        """
        self.are_kept = self.size <= 2
        if self._sockets and not self.are_kept:
            self._releases += 1
            self.close()

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()

    # Joining.

    def _join(self) -> None:
        if self.size > 1 and not self._sockets:
            key = f"{self.key}/{self._releases}" if self._releases else self.key
            self._accept(key) if self.rank == 0 else self._connect(key)

    def _accept(self, key: str) -> None:
        def absent() -> set[int]:
            return set(range(1, self.size)) - self._sockets.keys()

        if rival := dial(key, self._families):  # it answers a second rank 0 with an error
            self._greet(rival)
        with listen(key, self._families, self.size) as listener:
            for _ in self._until(absent):
                for peer in self._readable(self._sockets, seconds=0):
                    self._receive(peer)  # only one that gives up speaks
                for _ in absent():  # all that are at the door, as a tick looks at every rank
                    if not _ready([listener], select.POLLIN, _TICK_SECONDS):
                        break
                    self._admit(listener.accept()[0], absent)
        for peer in self._sockets:
            self._send(peer, None)

    def _admit(self, channel: socket.socket, absent: Callable[[], set[int]]) -> None:
        self._sockets[_NEWCOMER] = channel
        channel.setblocking(False)
        greeting = self._read_message(_NEWCOMER, absent()) if is_own_user(channel) else None
        if not isinstance(greeting, list):  # it has left, perhaps with an error of its own
            self._sockets.pop(_NEWCOMER).close()
            return
        rank, size = greeting
        if size != self.size or rank not in absent():
            joined = set(range(self.size)) - absent()
            raise MismatchError(
                f"a process joined as rank {rank} of {size}, but the job has {self.size} ranks "
                f"and {name_ranks(joined)} had joined"
            )
        self._sockets[rank] = self._sockets.pop(_NEWCOMER)

    def _connect(self, key: str) -> None:
        for _ in self._until(lambda: {0} - self._sockets.keys()):
            if channel := dial(key, self._families):
                self._greet(channel)
            else:
                time.sleep(0.002)

    def _greet(self, channel: socket.socket) -> None:
        """Returns once rank 0 has admitted everyone."""
        self._sockets[0] = channel
        self._write_message(0, [self.rank, self.size])
        self._receive(0)

    # Files.

    def _send_descriptor(self, peer: int, descriptor: int) -> None:
        self._send(peer, None)
        self._wait_for(peer, select.POLLOUT, {peer})
        with ignoring(ConnectionError):  # the next read reports the exit
            socket.send_fds(self._sockets[peer], [b"f"], [descriptor], socket.MSG_NOSIGNAL)

    def _receive_descriptor(self, peer: int) -> int:
        self._receive(peer)
        self._wait_for(peer, select.POLLIN, {peer})
        with ignoring(ConnectionError):
            _, descriptors, flags, _ = socket.recv_fds(self._sockets[peer], 1, 1)
            if descriptors:
                os.set_inheritable(descriptors[0], False)
                return descriptors[0]
            if flags & socket.MSG_CTRUNC:  # it was sent, but this process has no room for it
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        raise self._lost(peer)

    # Messages.

    def _send(self, peer: int, value: Any) -> None:
        self._write_message(peer, {"value": value})

    def _receive(self, peer: int) -> Any:
        message = self._read_message(peer, {peer})
        if message is None:
            raise self._lost(peer)
        if "error" in message:
            raise errors.decode(*message["error"])
        return message["value"]

    def _write_message(self, peer: int, message: Any) -> None:
        rest = memoryview(_framed(message))
        self._half_told.add(peer)
        with ignoring(ConnectionError):  # the next read reports the exit
            while rest:
                self._wait_for(peer, select.POLLOUT, {peer})
                rest = rest[self._sockets[peer].send(rest, socket.MSG_NOSIGNAL) :]
        self._half_told.discard(peer)

    def _read_message(self, peer: int, blamed: set[int]) -> Any:
        """None if the other end has gone."""

        def read(length: int) -> bytes:
            data = b""
            while len(data) < length:
                self._wait_for(peer, select.POLLIN, blamed)
                more = self._sockets[peer].recv(min(length - len(data), _MAX_MESSAGE_BYTES))
                if not more or length > _MAX_MESSAGE_BYTES:
                    raise ConnectionError
                data += more
            return data

        with ignoring(ConnectionError):
            return json.loads(read(*_LENGTH.unpack(read(_LENGTH.size))))
        return None

    # Waits and failures.

    def _wait_for(self, peer: int, event: int, blamed: set[int]) -> None:
        def missing() -> set[int]:
            return set() if _ready([self._sockets[peer]], event, _TICK_SECONDS) else blamed

        for _ in self._until(missing, _GRACE_SECONDS):
            pass

    def _until(self, missing: Callable[[], set[int]], grace: float = 0) -> Iterator[None]:
        start = time.monotonic()
        while late := missing():
            names = [self.names[rank] for rank in late]
            self.poll(names, time.monotonic() - start)
            if awake_since(start) > self.timeout + grace:
                raise errors.late_to_join(names, self.timeout)
            yield

    def _readable(self, peers: Iterable[int], seconds: float = _TICK_SECONDS) -> list[int]:
        """Those that have written or gone."""
        by_descriptor = {self._sockets[peer].fileno(): peer for peer in peers}
        channels = [self._sockets[peer] for peer in by_descriptor.values()]
        return [by_descriptor[found] for found in _ready(channels, select.POLLIN, seconds)]

    def _lost(self, peer: int) -> PeerLostError:
        self.poll([], 0)  # the peer may have left because of another rank
        name = self.names[peer]
        return PeerLostError(f"rank {name} exited while the group was being set up", [name])

    @contextlib.contextmanager
    def _announcing_errors(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:  # an interrupt has cut the `with` short, and this is the collector
            raise
        except BaseException as error:
            self.announce(error)
            raise


def _ready(channels: Iterable[socket.socket], event: int, seconds: float) -> list[int]:
    poller = select.poll()
    for channel in channels:
        poller.register(channel, event)
    return [descriptor for descriptor, _ in poller.poll(seconds * 1000)]


def _framed(message: Any) -> bytes:
    data = json.dumps(message).encode()
    return _LENGTH.pack(len(data)) + data
