"""Waits, and measures waits without the time for which the process was stopped.

A job that is suspended for longer than its timeout has no late rank when it resumes. Waits look at
the clock every few milliseconds, so a long gap between two looks is time in which none could run.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

_LONGEST_TICK_SECONDS = 0.5
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1e-5, 0.02

_last_look = time.monotonic()
#: The start and end of the latest gaps. A wait that never looks often enough still ends, as its
#: oldest gaps are forgotten.
_gaps: deque[tuple[float, float]] = deque(maxlen=16)


class _Thread(threading.local):
    #: The most that this thread's present wait may count for.
    limit: Callable[[], float] | None = None


_thread = _Thread()


def wait_until(is_done: Callable[[], object], seconds: float = math.inf) -> bool:
    """Asks until the answer is true. False if it is not after so many seconds awake.

    It pauses for a tenth of the time so far, up to 20 ms. `is_done` may end the wait by raising.
    """
    start = time.monotonic()
    while not is_done():
        if (waited := awake_since(start)) >= seconds:
            return False
        time.sleep(min(max(waited / 10, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
    return True


@contextlib.contextmanager
def counting_at_most(limit: Callable[[], float]) -> Iterator[None]:
    """Inside it, this thread's `awake_seconds` gives no more than `limit()`."""
    _thread.limit = limit
    try:
        yield
    finally:
        _thread.limit = None


def awake_seconds(waited: float) -> float:
    """Of the last `waited` seconds, those in which this process was not suspended.

    Call it on every tick of a wait, at least a few times a second, and compare it with the timeout.
    """
    return _awake(min(waited, _thread.limit()) if _thread.limit else waited)


def awake_since(start: float) -> float:
    """The seconds since this `time.monotonic()` in which the process was not suspended."""
    return _awake(time.monotonic() - start)


def _awake(waited: float) -> float:
    global _last_look
    previous, now = _last_look, time.monotonic()
    if now - previous > _LONGEST_TICK_SECONDS:
        _gaps.append((previous, now))
    _last_look = now
    # Two threads may both have recorded one gap, so it is counted from where the last one ended.
    counted_until, asleep = now - waited, 0.0
    for start, end in tuple(_gaps):
        asleep += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    return waited - asleep
