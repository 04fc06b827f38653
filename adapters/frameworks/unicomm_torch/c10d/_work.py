"""The handles that torch gets for calls."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from _unicomm_shared.process_group import Batch, Handle
from unicomm.plugin import Tensor, reraise_interrupt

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
    """A call that has been started."""

    def __init__(self, results: list[Tensor], handle: Handle) -> None:
        super().__init__(results)
        self._handle = handle

    @property
    def _outcome(self) -> Any:
        return self._handle.work.outcome

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._handle.wait(limit(timeout))
        return True

    def is_completed(self) -> bool:
        return self._handle.done()

    def exception(self) -> BaseException | None:
        return self._handle.exception()

    def source_rank(self) -> int:
        return (self._handle.peers or ())[0]

    _source_rank = source_rank

    def _future(self) -> Any:
        if _thread.in_callback and self._handle.peers is None:
            self._outcome.wait()  # the callback may wait for the future, on the group's own thread
        future = self._new_future()

        def settle(outcome: Future[Any]) -> None:
            outer, _thread.in_callback = _thread.in_callback, True
            try:
                self._handle.work.on_its_stream(lambda: future.set_result(self._results))
            finally:
                _thread.in_callback = outer

        def checked(settled: Any) -> list[Tensor]:
            self._outcome.result()
            return self._results

        # torch's C++ takes `set_exception` for a result. Only a callback can fail a future.
        chained = future.then(checked)
        self._outcome.add_done_callback(settle)
        return chained


@never_traced
class Coalesced(Finished):
    """The calls of a coalescing block."""

    def __init__(self, results: list[Tensor], batch: Batch) -> None:
        super().__init__(results)
        self._batch = batch

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._batch.wait(limit(timeout))
        return True

    def is_completed(self) -> bool:
        return self._batch.done()

    def exception(self) -> BaseException | None:
        return self._batch.exception()

    def _future(self) -> Any:
        self.wait()
        return super()._future()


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
