"""Counts of sent messages, kept in the store, by which a receive from any source finds one."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
from collections import Counter
from typing import Any

import torch.distributed as dist

from unicomm.plugin import Worker

from .._connections import connections_to

# Between a rank's posts, until some rank has received from any source. It spares the store.
_PAUSE_SECONDS = 0.5
_CLOSE_SECONDS = 1.0


class Tally:
    def __init__(self, store: Any, name: str, rank: int, size: int) -> None:
        """No other group has the `name`."""
        self._name, self._connections = name, connections_to(store)
        self._store, self._rank, self._size = store, rank, size
        self._sent: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._stale = self._asked = False
        self._closing = threading.Event()
        self._worker: Worker | None = None
        self._own: Any = None
        self._senders: list[int] = []

    def count(self, peer: int) -> None:
        with self._lock:
            self._sent[peer] += 1
            if not self._stale:
                self._stale, self._worker = True, self._worker or Worker()
                self._worker.submit(self._post)

    def sent_here(self) -> dict[int, int]:
        """By peer."""
        try:
            store = self._connection()
            if not self._asked:
                store.set("asked", "1")
                self._asked = True
            silent = set(range(self._size)).difference(self._senders)
            self._senders += [peer for peer in silent if store.check([f"sent/{peer}"])]
            posts = {peer: store.get(f"sent/{peer}") for peer in self._senders}
        except RuntimeError:  # the store has gone with rank 0, whose last messages may be here
            return {peer: sys.maxsize for peer in range(self._size) if peer != self._rank}
        return {peer: json.loads(post).get(str(self._rank), 0) for peer, post in posts.items()}

    def close(self) -> None:
        self._closing.set()
        if self._worker:
            self._worker.close(_CLOSE_SECONDS)

    def _connection(self) -> Any:
        if self._own is None:
            self._store.check(["asked"])  # raises if the store has gone; `clone` would keep trying
            shared = self._connections.shared()  # the program's waits block the first
            self._own = dist.PrefixStore(self._name, shared)
        return self._own

    def _post(self) -> None:
        with self._lock:
            self._stale, text = False, json.dumps(self._sent)
        with contextlib.suppress(RuntimeError):
            self._connection().set(f"sent/{self._rank}", text)
            if not (self._closing.is_set() or self._connection().check(["asked"])):
                self._closing.wait(_PAUSE_SECONDS)
