"""What Paddle's calls return.

Paddle's Gloo has finished when it returns, so programs for CPUs may never wait for a task.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from datetime import timedelta

from unicomm.plugin import Tensor, Work, is_unwinding

from .toolkit import TOOLKIT

#: The tasks on CPU that the program still holds. Those that it has dropped have finished.
_held: weakref.WeakSet[Task] = weakref.WeakSet()


class Task:
    """A call that has been made. If it has finished, or is in the current stream, it is empty."""

    def __init__(
        self, work: Work[None] | None = None, on_cpu: Sequence[Tensor] = (), timeout: float = 0
    ) -> None:
        """With tensors `on_cpu`, dropping it waits for the call, for at most `timeout`."""
        self._work, self._on_cpu, self._timeout = work, on_cpu, timeout
        self._thread = threading.get_ident()
        if on_cpu:
            _held.add(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a device the current stream waits. A timeout of 0 is none."""
        if self._work:
            self._work.wait(timeout.total_seconds() if timeout else None)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._work is None or self._work.done()

    def is_sync(self) -> bool:
        return self._work is None

    def __del__(self) -> None:
        """Python would ignore an error here, so it is left for the group's next call."""
        work = self._work
        if not (work and self._on_cpu) or work.done():
            return
        # The collector may also run this on the thread that makes the call.
        if self._thread == threading.get_ident() and not is_unwinding():
            stop_expecting = work.expect()
            work.outcome.wait(2 * self._timeout)
            stop_expecting()


def wait_for_tasks_on(tensor: Tensor) -> None:
    """For `paddle.distributed.wait`, which by default names no group."""
    start, end = _extent(tensor)
    for task in [*_held]:
        if any(first < end and start < last for first, last in map(_extent, task._on_cpu)):
            task.wait()


def _extent(tensor: Tensor) -> tuple[int, int]:
    framework = TOOLKIT.framework
    if 0 in tensor.shape:
        return 0, 0
    steps = zip(framework.strides(tensor), tensor.shape, strict=True)
    start = framework.pointer(tensor)
    return start, start + 1 + sum(stride * (length - 1) for stride, length in steps)
