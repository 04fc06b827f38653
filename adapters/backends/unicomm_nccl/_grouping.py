"""Makes NCCL calls as one group, which no interrupt can leave open."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from operator import methodcaller

NativeCall = Callable[[], object]

_call = methodcaller("__call__")


def as_one_group(start: NativeCall, transfers: Sequence[NativeCall], end: NativeCall) -> None:
    """Calls them in turn, and `end` even if a transfer fails.

    A group that stays open holds back every later NCCL call of the thread, the framework's too.
    Python runs signal handlers only between its own instructions, so one loop in C makes all the
    calls. Each must therefore be a compiled function, or a `functools.partial` of one.
    """
    ending = map(_call, [end])  # an iterator, so it ends the group only once
    results: list[object] = []
    try:
        results.extend(chain(map(_call, [start, *transfers]), ending))
    finally:
        if results:  # `extend` keeps what it had before an error, so the group has been started
            results.extend(ending)
