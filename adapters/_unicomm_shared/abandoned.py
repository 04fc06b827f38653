"""Makes the exit wait for calls into a framework that a failed group has left behind.

One that returns while Python shuts down aborts the process, and a peer's exit is what ends it.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from multiprocessing.util import Finalize

from unicomm.plugin import wait_until

_EXIT_SECONDS = 3.0

_calls: list[None] = []
os.register_at_fork(after_in_child=_calls.clear)


@functools.cache
def _await_at_exit(process: int) -> None:
    """Once in each process, and after the groups' own closing."""
    Finalize(None, wait_until, (lambda: not _calls, _EXIT_SECONDS), exitpriority=-1)


@contextlib.contextmanager
def may_be_abandoned() -> Iterator[None]:
    _await_at_exit(os.getpid())
    _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()
