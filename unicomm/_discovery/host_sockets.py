"""Unix sockets from rank 0 to each other rank of a host. They carry set-up, never tensors."""

from __future__ import annotations

import contextlib
import hashlib
import json
import mmap
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .._contracts import errors
from .._contracts.errors import (
    CommError,
    CommTimeoutError,
    MismatchError,
    PeerLostError,
    name_ranks,
)

_LENGTH = struct.Struct("I")
_MAX_MESSAGE_BYTES = 16 << 20
_TICK_SECONDS = 0.02
# Only rank 0 knows who is missing, so the others give it time to say so.
_GRACE_SECONDS = 2.0


class HostSockets:
    """Joins the `size` processes of this user on this host that pass the same `key`.

    `names` are the numbers by which errors call the ranks. `poll` runs during every wait and may
    raise.
    """

    def __init__(
        self, key: str, rank: int, names: Sequence[int], timeout: float, poll: Callable[[], None]
    ) -> None:
        self.key, self.rank, self.size = key, rank, len(names)
        self.timeout, self.poll = timeout, poll
        self.names = names
        self._sockets: dict[int, socket.socket] = {}
        # Abstract names leave no file behind. Anyone may take one, hence a random suffix.
        self._prefix = f"unicomm-{hashlib.sha256(key.encode()).hexdigest()[:32]}-"
        try:
            with self._announcing_errors():
                if rank != 0:
                    self._connect()
                elif self.size > 1:
                    self._accept()
        except BaseException:
            self.close()
            raise

    def gather(self, value: Any) -> list[Any]:
        """Collective: every rank's JSON value."""
        with self._announcing_errors():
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
        with self._announcing_errors():
            if self.rank != 0:
                self._receive(0)
                descriptors = socket.recv_fds(self._sockets[0], 1, 1)[1]
                if not descriptors:
                    raise self._lost(0)
                os.set_inheritable(descriptors[0], False)
                return descriptors[0]
            descriptor = os.memfd_create("unicomm")
            os.ftruncate(descriptor, nbytes)
            for peer, channel in self._sockets.items():
                self._send(peer, None)
                with contextlib.suppress(ConnectionError):
                    socket.send_fds(channel, [b"f"], [descriptor])
            return descriptor

    def share_memory(self, nbytes: int) -> mmap.mmap:
        descriptor = self.share_file(nbytes)
        try:
            return mmap.mmap(descriptor, nbytes)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()

    def _accept(self) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{self._prefix}{secrets.token_hex(8)}")
            listener.listen(self.size)
            listener.settimeout(_TICK_SECONDS)
            for _ in self._until(lambda: set(range(1, self.size)) - self._sockets.keys()):
                for peer in self._readable(self._sockets, seconds=0):  # only an exit is readable
                    raise self._lost(peer)
                with contextlib.suppress(TimeoutError):
                    self._admit(listener.accept()[0])
        for peer in self._sockets:
            self._send(peer, None)

    def _admit(self, channel: socket.socket) -> None:
        channel.settimeout(self.timeout)
        greeting = _read_message(channel) if _is_own_user(channel) else None
        if greeting is None:
            channel.close()
            return
        rank, size = greeting
        if size != self.size or rank in self._sockets:
            self._sockets[-1] = channel
            raise MismatchError(
                f"a process joined as rank {rank} of {size}, but the job has {self.size} ranks "
                f"and {name_ranks(peer for peer in (0, *self._sockets) if peer >= 0)} had joined"
            )
        self._sockets[rank] = channel

    def _connect(self) -> None:
        for _ in self._until(lambda: {0} - self._sockets.keys()):
            for line in Path("/proc/net/unix").read_bytes().splitlines():
                _, found, suffix = line.partition(f" @{self._prefix}".encode())
                if found and not self._sockets:
                    self._try_listener(f"\0{self._prefix}".encode() + suffix)
            if not self._sockets:
                time.sleep(0.002)
        self._receive(0)

    def _try_listener(self, address: bytes) -> None:
        channel = socket.socket(socket.AF_UNIX)
        channel.settimeout(self.timeout)
        if channel.connect_ex(address) == 0 and _is_own_user(channel):
            self._sockets[0] = channel
            _write_message(channel, [self.rank, self.size])
        else:
            channel.close()

    def _until(self, missing: Callable[[], set[int]], grace: float = 0) -> Iterator[None]:
        start = time.monotonic()
        while late := missing():
            if time.monotonic() - start > self.timeout + grace:
                names = [self.names[rank] for rank in late]
                raise CommTimeoutError(
                    f"{name_ranks(names)} did not join within {self.timeout:g} s", names
                )
            self.poll()
            yield

    def _readable(self, peers: Iterable[int], seconds: float = _TICK_SECONDS) -> list[int]:
        by_descriptor = {self._sockets[peer].fileno(): peer for peer in peers}
        poller = select.poll()
        for descriptor in by_descriptor:
            poller.register(descriptor, select.POLLIN)
        return [by_descriptor[descriptor] for descriptor, _ in poller.poll(seconds * 1000)]

    def _send(self, peer: int, value: Any) -> None:
        _write_message(self._sockets[peer], {"value": value})

    def _receive(self, peer: int) -> Any:
        for _ in self._until(lambda: {peer}.difference(self._readable([peer])), _GRACE_SECONDS):
            pass
        message = _read_message(self._sockets[peer])
        if message is None:
            self.poll()  # the peer may have left because of another rank
            raise self._lost(peer)
        if "error" in message:
            raise errors.decode(*message["error"])
        return message["value"]

    def _lost(self, peer: int) -> PeerLostError:
        name = self.names[peer]
        return PeerLostError(f"rank {name} exited while the group was being set up", [name])

    @contextlib.contextmanager
    def _announcing_errors(self) -> Iterator[None]:
        try:
            yield
        except CommError as error:
            for channel in self._sockets.values():
                _write_message(channel, {"error": errors.encode(error)})
            raise


def _is_own_user(channel: socket.socket) -> bool:
    credentials = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    user: int = struct.unpack("iII", credentials)[1]
    return user == os.geteuid()


def _write_message(channel: socket.socket, message: Any) -> None:
    data = json.dumps(message).encode()
    with contextlib.suppress(ConnectionError):  # the next read reports the exit
        channel.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def _read_message(channel: socket.socket) -> Any:
    """None if the other end has gone."""

    def read(length: int) -> bytes:
        data = b""
        while len(data) < length:
            if length > _MAX_MESSAGE_BYTES or not (more := channel.recv(length - len(data))):
                raise ConnectionError
            data += more
        return data

    try:
        return json.loads(read(*_LENGTH.unpack(read(_LENGTH.size))))
    except ConnectionError:
        return None
