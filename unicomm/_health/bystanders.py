"""Tells the waits that hold up a program from those that go on beside it, while it may hang.

Only the first kind may pass the blame for the process's lateness on to another rank.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

#: Our own threads, and those of C++ libraries such as autograd's, work for the main one.
_SERVANTS = ("unicomm", "Dummy-")
#: A main thread that is in one of these may well be waiting for another thread.
_WAITING_MODULES = ("threading", "selectors")


class _Thread(threading.local):
    is_awaited: Callable[[], bool] | None = None


_thread = _Thread()
_main_has_called = False


@contextlib.contextmanager
def in_background(is_awaited: Callable[[], bool]) -> Iterator[None]:
    """Inside it, this thread runs started calls."""
    _thread.is_awaited = is_awaited
    try:
        yield
    finally:
        _thread.is_awaited = None


def is_unawaited() -> bool:
    """Whether this thread runs a started call for which the program is not waiting."""
    return _thread.is_awaited is not None and not _thread.is_awaited()


def note_call() -> None:
    global _main_has_called
    _main_has_called = _main_has_called or threading.current_thread() is threading.main_thread()


def is_side_thread() -> bool:
    """Whether this is a thread of the program's, beside a main one that goes its own way.

    Where the main thread makes no calls, as in an actor of Ray, another one is the program.
    """
    thread, main = threading.current_thread(), threading.main_thread()
    if thread is main or thread.name.startswith(_SERVANTS) or not _main_has_called:
        return False
    frame = sys._current_frames().get(main.ident or 0)
    return frame is not None and frame.f_globals.get("__name__") not in _WAITING_MODULES
