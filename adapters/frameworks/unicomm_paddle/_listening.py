"""Has a store of Paddle's listen on one address. By itself it can only listen on all."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

_LIBUV = "FLAGS_tcp_store_using_libuv"
_LISTENING = "0A"  # a state in /proc/net/tcp


def at_address(host: str, port: int, open_store: Callable[[str, int], Any]) -> Any:
    """Opens the store on a port that nobody is told, and puts another listener in place of its own.

    Without libuv, the store's thread knows its listener only by the descriptor's number.
    """
    with socket.create_server((host, port)) as wanted:
        with socket.socket() as probe:
            probe.bind(("", 0))  # the store needs a port that is free on every address
            unknown = probe.getsockname()[1]
        usual = paddle.get_flags(_LIBUV)
        paddle.set_flags({_LIBUV: False})
        try:
            store = open_store("127.0.0.1", unknown)
        finally:
            paddle.set_flags(usual)
        store.add("unicomm/accepted", 0)  # or its own connection could end with the listener
        descriptor = _listener_on(unknown)
        with socket.socket(fileno=os.dup(descriptor)) as own:
            os.dup2(wanted.fileno(), descriptor, inheritable=False)
            own.shutdown(socket.SHUT_RDWR)  # this also wakes the thread, which then looks again
    return store


def _listener_on(port: int) -> int:
    """This process's descriptor of the socket that listens on the port."""
    tables = filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6")))
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    on_port = [row for row in rows if row[3] == _LISTENING and row[1].endswith(f":{port:04X}")]
    names = {f"socket:[{row[9]}]" for row in on_port}
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # it has been closed since
            if os.readlink(f"/proc/self/fd/{descriptor}") in names:
                return int(descriptor)
    raise RuntimeError(f"Paddle's store does not listen on its port, {port}")
