"""On one device, HCCL takes one call at a time, whichever groups and threads make them."""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Iterator

from unicomm.plugin import Peers

from ._linking import TICK_SECONDS

#: By device. Reentrant, as a signal handler may make a call.
_locks: dict[int, threading.RLock] = {}
#: Ranks seed the usual generator alike.
_pauses = random.SystemRandom()


@contextlib.contextmanager
def alone(peers: Peers, ordinal: int) -> Iterator[None]:
    """For a call that returns without its peers."""
    lock = _lock_of(ordinal)
    while not lock.acquire(timeout=TICK_SECONDS):
        peers.check()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def together(peers: Peers, ordinal: int) -> Iterator[None]:
    """Collective, for a call that waits for its peers.

    It takes all their devices or none. In a ring, each rank could otherwise hold its own for one
    neighbour and wait for the other.
    """
    lock = _lock_of(ordinal)
    peers.gather(None)  # a late peer must not keep the device from other groups
    while True:
        is_held = lock.acquire(blocking=False)
        try:
            if all(peers.gather(is_held)):
                yield
                return
        finally:
            if is_held:
                lock.release()
        time.sleep(_pauses.uniform(0, TICK_SECONDS))


def _lock_of(ordinal: int) -> threading.RLock:
    return _locks.get(ordinal) or _locks.setdefault(ordinal, threading.RLock())
