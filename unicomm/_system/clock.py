"""Measures waits without the time for which the process was stopped.

A job that is suspended for longer than its timeout has no late rank when it resumes. Waits look at
the clock every few milliseconds, so a long gap between two looks is time in which none could run.
"""

from __future__ import annotations

import time
from collections import deque

_LONGEST_TICK_SECONDS = 0.5

_last_look = time.monotonic()
#: The start and end of the latest gaps. A wait that never looks often enough still ends, as its
#: oldest gaps are forgotten.
_gaps: deque[tuple[float, float]] = deque(maxlen=16)


def awake_seconds(waited: float) -> float:
    """Of the last `waited` seconds, those in which this process was not suspended.

    Call it on every tick of a wait, at least a few times a second, and compare it with the timeout.
    """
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


def awake_since(start: float) -> float:
    """`awake_seconds` of a wait that began at this `time.monotonic()`."""
    return awake_seconds(time.monotonic() - start)
