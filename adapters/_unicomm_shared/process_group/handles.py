"""Calls that have been started."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import unicomm as uc
from unicomm.plugin import Outcome, Work

from .streams import Mark


class Transfer(Work[Any]):
    """A message. From device to device, its outcome is the place in a stream where it ends."""

    def __init__(self, outcome: Outcome[Any], release: Callable[[], None] = lambda: None) -> None:
        """`release` queues a message that a batch holds back, which nobody could else wait for."""
        self._outcome, self._release = outcome, release

    @property
    def outcome(self) -> Outcome[Any]:
        if not self._outcome.done():
            self._release()
        return self._outcome

    def on_its_stream(self, step: Callable[[], object]) -> None:
        if end := self._end():
            end.on_its_stream(step)
        else:
            step()

    def _wait(self) -> None:
        if end := self.outcome.result():
            end.hold_current_stream()

    def _done(self) -> bool:
        return self.outcome.done() and (not (end := self._end()) or end.is_reached())

    def _end(self) -> Mark | None:
        return None if self.outcome.exception() else self._outcome.result()


class Handle:
    """One collective or message."""

    def __init__(self, name: str, work: Work[Any], peers: Sequence[int] | None = None) -> None:
        """A message has `peers`: one rank, or none while a receive's source is open."""
        self.name, self.work, self.peers = name, work, peers

    def wait(self, seconds: float | None = None) -> None:
        """On a device the current stream waits. A timeout raises, and leaves the call running."""
        if seconds is not None and not self.work.outcome.wait(seconds):
            message = f"{self.name} did not finish within {seconds:g} s"
            raise uc.CommTimeoutError(message, self.peers or ())
        self.work.wait()

    def done(self) -> bool:
        return self.work.done()

    def exception(self) -> BaseException | None:
        outcome = self.work.outcome
        return outcome.exception() if outcome.done() else None


class Batch:
    """Several, with the same methods."""

    def __init__(self, handles: Sequence[Handle]) -> None:
        self.handles = handles

    def wait(self, seconds: float | None = None) -> None:
        for handle in self.handles:
            handle.wait(seconds)

    def done(self) -> bool:
        return all(handle.done() for handle in self.handles)

    def exception(self) -> BaseException | None:
        return next(filter(None, (handle.exception() for handle in self.handles)), None)
