"""The handles that torch gets for calls."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from unicomm.plugin import Tensor, Work, reraise_interrupt

from .._eager import never_traced
from ._arguments import limit


class _Thread(threading.local):
    in_callback = False
    #: While `held_by` asks, `get_future` only leaves its handle in `found`.
    is_seeking = False
    found: Finished | None = None


_thread = _Thread()
_UNKNOWN_OP = int(torch._C._distributed_c10d.OpType.UNKNOWN)


@never_traced
class Finished(dist.Work):  # type: ignore[misc]
    """A call that has returned. On a device, it is in the caller's stream."""

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Any:
        if _thread.is_seeking:
            _thread.found = self
            return torch.futures.Future()
        return self._future()

    def _future(self) -> Any:
        future = self._new_future()
        future.set_result(self._results)
        return future

    def _new_future(self) -> Any:
        return torch.futures.Future(devices=[*{t.device for t in self._results if not t.is_cpu}])


@never_traced
class Running(Finished):
    """A call that has been started, or the calls of a coalescing block."""

    #: The results by which `wait_tensor` finds it.
    _registered: Sequence[Tensor] = ()

    def __init__(self, results: list[Tensor], *works: Work[Any]) -> None:
        dist.Work.__init__(self)
        self._results, self._works = results, works

    def register(self, tell_torch: bool) -> None:
        """For a compiled graph that waits for an eager call. `wait` undoes it, also torch's."""
        for tensor in self._results if tell_torch else ():
            torch._C._distributed_c10d._register_work(tensor, self)
        self._registered = self._results

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            work.wait(limit(timeout) if timeout else None)
        registered, self._registered = self._registered, ()
        for tensor in registered:  # nothing else takes it out of torch's registry
            torch.ops._c10d_functional.wait_tensor(tensor)
        return True

    def is_completed(self) -> bool:
        return all(work.done() for work in self._works)

    def exception(self) -> BaseException | None:
        ended = (work.outcome for work in self._works if work.outcome.done())
        return next(filter(None, (outcome.exception() for outcome in ended)), None)

    def source_rank(self) -> int:
        return self._works[0].peers[0]

    _source_rank = source_rank

    def _future(self) -> Any:
        if len(self._works) != 1:
            self.wait()
            return super()._future()
        (work,), future = self._works, self._new_future()
        stop_expecting, outcome = work.expect(), work.outcome
        if _thread.in_callback and work.name not in ("send", "recv"):
            work.finish()  # the callback may wait for the future, on the group's own thread

        def settle(_: Future[Any]) -> None:
            stop_expecting()
            outer, _thread.in_callback = _thread.in_callback, True
            try:
                work.on_its_stream(lambda: future.set_result(self._results))
            finally:
                _thread.in_callback = outer

        def checked(settled: Any) -> list[Tensor]:
            outcome.result()
            return self._results

        # torch's C++ takes `set_exception` for a result. Only a callback can fail a future.
        chained = future.then(checked)
        outcome.add_done_callback(settle)
        return chained


def held_by(work: Any) -> Finished | None:
    """Our handle inside one of torch's. `get_future` is the one harmless call that reaches it."""
    if type(work) is not dist.Work or int(work._get_op_type()) != _UNKNOWN_OP:
        return None
    _thread.is_seeking = True
    try:
        work.get_future()
    except Exception as error:  # another backend's, without futures
        reraise_interrupt(error)
    finally:
        found, _thread.found, _thread.is_seeking = _thread.found, None, False
    return found
