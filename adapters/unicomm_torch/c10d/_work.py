"""The handles that torch gets for calls."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import unicomm as uc
from unicomm.plugin import Outcome, Tensor, Work

from .._eager import never_traced


class _Thread(threading.local):
    in_callback = False


_thread = _Thread()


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
        future = self._new_future()
        future.set_result(self._results)
        return future

    def _new_future(self) -> Any:
        return torch.futures.Future(devices=[*{t.device for t in self._results if t.is_cuda}])


class Transfer:
    """A message, with the methods of a `Work`. On a device its outcome is a place in a stream."""

    def __init__(self, outcome: Outcome[Any]) -> None:
        self.outcome = outcome

    def wait(self) -> None:
        if end := self.outcome.result():
            end.hold_current_stream()

    def done(self) -> bool:
        return self.outcome.done() and (not (end := self._end()) or end.is_reached())

    def on_its_stream(self, step: Callable[[], object]) -> None:
        with end.on_its_stream() if (end := self._end()) else contextlib.nullcontext():
            step()

    def _end(self) -> Any:
        return None if self.outcome.exception() else self.outcome.result()


@never_traced
class Running(Finished):
    """A call that has been started."""

    def __init__(
        self,
        name: str,
        results: list[Tensor],
        work: Work[Any] | Transfer,
        peers: Sequence[int] | None = None,
    ) -> None:
        """A message has `peers`, and a collective has None."""
        super().__init__(results)
        self._name, self._work, self._outcome, self._peers = name, work, work.outcome, peers

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = timeout.total_seconds() if timeout else 0  # torch passes 0 or less for none
        if not self._outcome.wait(limit if limit > 0 else None):
            message = f"{self._name} did not finish within {limit:g} s"
            raise uc.CommTimeoutError(message, self._peers or ())
        self._work.wait()
        return True

    def is_completed(self) -> bool:
        return self._work.done()

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def source_rank(self) -> int:
        return (self._peers or ())[0]

    _source_rank = source_rank

    def get_future(self) -> Any:
        if _thread.in_callback and self._peers is None:
            self._outcome.wait()  # the callback may wait for the future, on the group's own thread
        future = self._new_future()

        def settle(outcome: Future[Any]) -> None:
            outer, _thread.in_callback = _thread.in_callback, True
            try:
                self._work.on_its_stream(lambda: future.set_result(self._results))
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
class Batch(Finished):
    """The calls of a coalescing block."""

    def __init__(self, works: Sequence[Finished]) -> None:
        super().__init__([tensor for work in works for tensor in work.result()])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def get_future(self) -> Any:
        self.wait()
        return super().get_future()
