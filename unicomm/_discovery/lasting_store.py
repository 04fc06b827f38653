"""The store of a group that `connect` has formed across hosts. It closes when no rank uses it."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Sequence
from multiprocessing.util import Finalize

from .._contracts.network import Channel, Network
from .._system.clock import awake_since

_IN_USE = "unicomm/in use"
_LOOK_SECONDS = 0.25
_IDLE_SECONDS = 5.0


class LastingStore(Network):
    """Groups within the first may outlive it, and need not include the store's holder.

    Every open group posts heartbeats, so each rank leaves a sign of use now and then as it posts.
    """

    def __init__(self, store: Network) -> None:
        self._store, self.engine, self.holds_store = store, store.engine, store.holds_store
        self._last_sign = 0.0

    def post(self, key: str, value: bytes, readers: Sequence[int]) -> None:
        self._store.post(key, value, readers)
        if time.monotonic() - self._last_sign > _IDLE_SECONDS / 5:
            self._last_sign = time.monotonic()
            self._store.post(_IN_USE, secrets.token_bytes(8), [0])

    def read(self, key: str) -> bytes | None:
        return self._store.read(key)

    def channel(self, key: str, ranks: Sequence[int]) -> Channel:
        return self._store.channel(key, ranks)

    def close(self) -> None:
        self._store.close()

    def close_when_idle(self) -> None:
        """For the holder. It returns at once."""
        exiting = threading.Event()

        def keep() -> None:
            sign, since = None, time.monotonic()
            with contextlib.suppress(ConnectionError):
                while awake_since(since) < _IDLE_SECONDS and not exiting.wait(_LOOK_SECONDS):
                    if (latest := self.read(_IN_USE)) != sign:
                        sign, since = latest, time.monotonic()
            self.close()
            at_exit.cancel()

        def stop() -> None:
            exiting.set()
            keeper.join(1)

        keeper = threading.Thread(target=keep, name="unicomm-store", daemon=True)
        # A thread that comes back from the store while Python shuts down aborts the process.
        at_exit = Finalize(None, stop, exitpriority=-1)
        keeper.start()
