"""Keeps Gloo's sockets from forked children, where they would make a dead parent look alive."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

#: By descriptor: the socket that it stood for. The number may have been reused since.
_withheld: dict[int, str] = {}


@contextlib.contextmanager
def withheld_from_children() -> Iterator[None]:
    """Gloo does not name its sockets, so this takes those that appear meanwhile."""
    before = _sockets().items()
    yield
    _withheld.update(_sockets().items() - before)


def _sockets() -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # it has been closed since
            if (target := os.readlink(f"/proc/self/fd/{name}")).startswith("socket:"):
                found[int(name)] = target
    return found


def _let_go() -> None:
    with open(os.devnull) as nothing:
        for descriptor, _ in _sockets().items() & _withheld.items():
            os.dup2(nothing.fileno(), descriptor, inheritable=False)  # its owner will close it
    _withheld.clear()


os.register_at_fork(after_in_child=_let_go)
