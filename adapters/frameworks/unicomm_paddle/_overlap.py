"""What a started op needs: the caller's modes on CPU, and streams on a GPU."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import paddle

from unicomm.plugin import Streams, Tensor, ThreadState

from ._autograd import saving

T = TypeVar("T")

_core = paddle.base.core
_HIGH_PRIORITY = 1


class PaddleThreadState(ThreadState):
    """Paddle orders a backward pass by the graph's shape, so any thread may make the node.

    Its hooks for saved tensors are the whole process's, though, so the saving waits for `finish`.
    """

    def __init__(self) -> None:
        self._grad, self._amp = paddle.is_grad_enabled(), _amp_state()
        self._saves: list[Callable[[], None]] = []

    def run(self, call: Callable[[], T]) -> T:
        amp, postponed = _amp_state(), saving.postponed
        try:
            _set_amp_state(*self._amp)
            saving.postponed = self._saves
            with paddle.set_grad_enabled(self._grad):
                return call()
        finally:
            saving.postponed = postponed
            _set_amp_state(*amp)

    def finish(self) -> None:
        while self._saves:
            with paddle.no_grad():  # it restores the mode, which a recomputation's hook leaves off
                self._saves.pop(0)()


def _amp_state() -> tuple[Any, str, bool]:
    amp = _core._get_amp_attrs()
    return amp._amp_level, amp._amp_dtype, amp._use_promote


def _set_amp_state(level: Any, dtype: str, promotes: bool) -> None:
    amp = _core._get_amp_attrs()
    amp._amp_level, amp._amp_dtype, amp._use_promote = level, dtype, promotes


_unreached: list[Any] = []
_unreached_lock = threading.RLock()


def _keep_until_reached(event: Any) -> None:
    """On a custom device, freeing an event waits for it, and holds up every thread meanwhile."""
    with _unreached_lock:
        _unreached[:] = [*(each for each in _unreached if not each.query()), event]


class _Detour(threading.local):
    #: The caller's stream and ours, while ours is Paddle's current one.
    streams: tuple[Any, Any] | None = None


_detour = _Detour()


@contextlib.contextmanager
def on_callers_stream() -> Iterator[None]:
    """For a GEMM, which keeps its place among the work on our stream.

    cuBLAS stays on the stream that was current at Paddle's first GEMM, whatever `set_stream` says.
    """
    if _detour.streams is None:
        yield
        return
    callers, ours = _detour.streams
    callers.wait_stream(ours)
    try:
        paddle.device.set_stream(callers)
        yield
    finally:
        paddle.device.set_stream(ours)
        ours.wait_stream(callers)


class PaddleStreams(Streams):
    def __init__(self, place: Any) -> None:
        self._place = place

    def new(self) -> Any:
        return paddle.device.Stream(self._place, _HIGH_PRIORITY)

    def current(self) -> Any:
        return paddle.device.current_stream(self._place)

    def call_on(self, stream: Any, current: Any, call: Callable[[], T]) -> T:
        outer = _detour.streams
        try:
            _detour.streams = outer[0] if outer else current, stream
            paddle.device.set_stream(stream)
            return call()
        finally:
            _detour.streams = outer
            paddle.device.set_stream(current)

    def mark(self, stream: Any) -> Any:
        event = stream.record_event()
        if isinstance(self._place, paddle.CustomPlace):
            _keep_until_reached(event)
        return event

    def is_capturing(self) -> bool:
        return bool(_core.is_cuda_graph_capturing())

    def protect(self, tensor: Tensor, stream: Any) -> bool:
        if not (hasattr(tensor, "_record_stream") and tensor.place.is_gpu_place()):
            return False
        if not (tensor.is_dense() and tensor.data_ptr()):
            return False
        self.call_on(stream, self.current(), tensor._record_stream)  # it takes the current one
        return True


class _Redirection(threading.local):
    #: Where unicomm queues this thread's work, in the place of Paddle's current stream.
    stream: Any = None


redirection = _Redirection()


class MessageStreams(PaddleStreams):
    """For calls that run no kernel of Paddle's, such as a message of a dense tensor.

    Paddle's current stream is the whole process's, and other threads queue messages too. So these
    streams never become that, and serve on any device.
    """

    def current(self) -> Any:
        return redirection.stream or super().current()

    def call_on(self, stream: Any, current: Any, call: Callable[[], T]) -> T:
        outer, redirection.stream = redirection.stream, stream
        try:
            return call()
        finally:
            redirection.stream = outer

    def protect(self, tensor: Tensor, stream: Any) -> bool:
        return False
