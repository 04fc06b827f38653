"""The addresses that `connect` takes, and the state of a TCP one's port."""

from __future__ import annotations

import re
import socket
from typing import NamedTuple

from .._system.interrupts import ignoring

_TCP = re.compile(
    r"tcp://(?:\[(?P<ipv6>[\da-fA-F:.]+)]|(?P<name>[\w.-]+)):(?P<port>\d{1,5})"
    r"(?:\?store=(?P<store>\w+))?",
    re.ASCII,
)
_MAX_PORT = 65535
_KNOCK_SECONDS = 1.0


class LocalAddress(NamedTuple):
    name: str


class TcpAddress(NamedTuple):
    host: str
    port: int
    #: The kind of store, if the address names one.
    store: str | None


def parse(address: object) -> LocalAddress | TcpAddress:
    if not isinstance(address, str):
        raise TypeError(f"address must be a string, not {address!r}")
    if address.startswith("local://") and (name := address.removeprefix("local://")):
        return LocalAddress(name)
    found = _TCP.fullmatch(address)
    if found is None:
        raise ValueError(f"address must be 'local://NAME' or 'tcp://HOST:PORT', not {address!r}")
    if not 0 < int(found["port"]) <= _MAX_PORT:
        raise ValueError(f"the port must be 1 to {_MAX_PORT}, not that of {address!r}")
    return TcpAddress(found["ipv6"] or found["name"], int(found["port"]), found["store"])


def bindable(host: str, port: int = 0) -> tuple[str, int]:
    """The host as a number, and that port or any, if a store could listen there. Else OSError."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the stores do
        probe.bind(address)
        number, port = probe.getsockname()[:2]
        return number, port


def is_listening(host: str, port: int) -> bool:
    """A store's own client would wait for it too, but could never be told to give up."""
    with ignoring(OSError), socket.create_connection((host, port), _KNOCK_SECONDS) as probe:
        return bool(probe.getsockname() != probe.getpeername())  # TCP can connect to itself
    return False
