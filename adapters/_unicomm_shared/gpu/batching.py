"""Lets a backend hold back the messages of a batch, and queue them as one.

The messages belong to different groups, so no connection can see a batch by itself.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Batch:
    def __init__(self, pointers: set[int]) -> None:
        self._pointers = pointers
        self._held: dict[Callable[[list[Any]], None], list[Any]] = {}

    def add(self, message: Any, pointer: int, queue_all: Callable[[list[Any]], None]) -> None:
        """`queue_all` will get the message, in order with the others that were added with it."""
        self._held.setdefault(queue_all, []).append(message)
        if pointer not in self._pointers:
            self.release()  # it is a staging copy, which is read or freed as soon as this returns

    def release(self) -> None:
        while self._held:
            queue_all, messages = self._held.popitem()
            queue_all(messages)


class _Thread(threading.local):
    batch: Batch | None = None


_thread = _Thread()


def open_batch() -> Batch | None:
    return _thread.batch


@contextlib.contextmanager
def batch_of(pointers: set[int]) -> Iterator[None]:
    """Around this thread's messages from and to those addresses.

    After an exception some may have counted without being sent, so their groups must be aborted.
    """
    try:
        batch = _thread.batch = Batch(pointers)
        yield
        batch.release()
    finally:
        _thread.batch = None
