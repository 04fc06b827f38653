"""Unix sockets that the processes of one user on one host find by a key."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import socket
import struct
from collections.abc import Collection
from pathlib import Path

from .._system.descriptors import fill_standard_streams


def listen(key: str, families: Collection[int], backlog: int) -> socket.socket:
    """A listener that never blocks. `families` are as in `Job`."""
    fill_standard_streams()
    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        listener.setblocking(False)
        # Abstract names leave no file behind. Anyone may take one, hence a random suffix.
        listener.bind(f"\0{_prefix(key)}{'.'.join(map(str, families))}-{secrets.token_hex(8)}")
        listener.listen(backlog)
        undo.pop_all()
    return listener


def dial(key: str, families: Collection[int]) -> socket.socket | None:
    """A connection that never blocks, if this user listens with the key and one of the families."""
    fill_standard_streams()
    prefix, wanted = _prefix(key).encode(), {str(family).encode() for family in families}
    for line in Path("/proc/net/unix").read_bytes().splitlines():
        _, found, suffix = line.partition(b" @" + prefix)
        if not found or (wanted and wanted.isdisjoint(suffix.partition(b"-")[0].split(b"."))):
            continue
        with contextlib.ExitStack() as undo:
            channel = undo.enter_context(socket.socket(socket.AF_UNIX))
            channel.setblocking(False)
            if channel.connect_ex(b"\0" + prefix + suffix) == 0 and is_own_user(channel):
                undo.pop_all()
                return channel
    return None


def is_own_user(channel: socket.socket) -> bool:
    credentials = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    user: int = struct.unpack("iII", credentials)[1]
    return user == os.geteuid()


def _prefix(key: str) -> str:
    return f"unicomm-{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()[:32]}-"
