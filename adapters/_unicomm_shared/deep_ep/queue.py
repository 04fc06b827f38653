"""Where a group's DeepEP calls run: in place, on a stream of their own, or on the group's thread.

`uc.start` does not fit. DeepEP hands out results before they are filled, and a call may start from
an earlier point than the end of the current stream.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import unicomm as uc
from unicomm.plugin import (
    Framework,
    Spec,
    Streams,
    Tensor,
    Work,
    enqueue,
    framework_of,
    must_run_at_once,
    together,
)

from .events import Event, streams_of

#: It takes the operands, and returns dense tensors.
Step = Callable[..., Sequence[Tensor]]


class Schedule(NamedTuple):
    """When a call runs, and on how much of a GPU."""

    after: Event | None
    is_async: bool
    max_sms: int | None = None


class _InFlight(NamedTuple):
    """What the communication stream uses, and the allocator cannot be told of."""

    #: None in a graph, where nobody may ask about an event.
    end: Any
    values: list[Any]


class Queue:
    """All buffers of a group share one, as their calls have one order."""

    def __init__(self, group: uc.Group) -> None:
        self.group = group
        self._streams: Streams | None = None
        self._stream: Any = None
        self._in_flight: deque[_InFlight] = deque()
        self._last_was_in_place = False
        self._unawaited: list[Work[None]] = []

    def run(
        self,
        name: str,
        step: Step,
        operands: Sequence[Any],
        schedule: Schedule,
        results: Callable[[], Sequence[Spec]] | None = None,
    ) -> tuple[Sequence[Tensor], Event | None]:
        """The step's results, and the event after which they are valid, if it is asynchronous.

        `operands` are all that the step uses, and the first is a tensor. `results` tells their
        specs in advance. Without it, a step on CPU tensors ends before this returns.
        """
        framework = framework_of(operands[0])
        assert framework is not None
        tensors = [each for each in operands if isinstance(each, framework.tensor_type)]
        device = framework.device(operands[0])
        on_cpu = device.type == "cpu"
        is_async = schedule.is_async and not must_run_at_once(framework, device, tensors)
        # DeepEP has no gradients. And before another thread reads a tensor, its owner may empty it.
        if framework.needs_grad(tensors) or (on_cpu and is_async):
            operands = [_alias(framework, each) for each in operands]
        call = partial(together, self.group, name, partial(step, *operands), schedule.max_sms)

        if is_async and (streams := streams_of(operands[0])):
            return self._on_stream(framework, streams, call, operands, schedule.after)
        if schedule.after and not (is_async and schedule.after.source is self):
            schedule.after.current_stream_wait()
        if is_async and on_cpu and results:
            return self._on_thread(framework, name, call, [*map(framework.empty, results())])
        self.note_use_in_place()
        return call(), Event() if schedule.is_async else None

    def note_use_in_place(self) -> None:
        """The current stream reads a handle, whose memory may return to the other stream's pool."""
        self._last_was_in_place = True

    def stream(self, streams: Streams) -> Any:
        """The communication stream."""
        if self._streams is None:
            self._streams, self._stream = streams, streams.new()
        return self._stream

    def end(self) -> Event:
        """After all asynchronous calls so far."""
        waits = [partial(self._wait, work) for work in self._unawaited]
        return Event(self._streams, self._stream, waits, self)

    def _on_stream(
        self,
        framework: Framework,
        streams: Streams,
        call: Callable[[], Sequence[Tensor]],
        operands: Sequence[Any],
        after: Event | None,
    ) -> tuple[Sequence[Tensor], Event]:
        current, stream, is_captured = (
            streams.current(),
            self.stream(streams),
            streams.is_capturing(),
        )
        if after:
            after.hold(stream)
        if self._last_was_in_place or not (after and after.streams):
            streams.hold(stream, streams.mark(current))
        self._last_was_in_place = False
        if not is_captured:
            self._release_finished(streams)
        unprotected = [
            each
            for each in operands
            if not (isinstance(each, framework.tensor_type) and streams.protect(each, stream))
        ]
        try:
            made = streams.call_on(stream, current, call)
        except BaseException:
            streams.hold(current, streams.mark(stream))  # a capture cannot end with a stream astray
            raise
        for tensor in made:
            streams.protect(tensor, current)
        end = Event(streams, stream)
        self._in_flight.append(_InFlight(None if is_captured else end.mark, unprotected))
        return made, end

    def _release_finished(self, streams: Streams) -> None:
        with contextlib.suppress(IndexError):
            while (end := self._in_flight[0].end) is None or streams.is_reached(end):
                self._in_flight.popleft()

    def _on_thread(
        self,
        framework: Framework,
        name: str,
        call: Callable[[], Sequence[Tensor]],
        targets: Sequence[Tensor],
    ) -> tuple[Sequence[Tensor], Event]:
        aliases = [_alias(framework, target) for target in targets]

        def fill() -> None:
            for alias, result in zip(aliases, call(), strict=True):
                framework.copy(alias, result)

        work = enqueue(self.group, name, partial(framework.thread_state(aliases).run, fill))
        self._unawaited = [*filter(_may_raise, self._unawaited), work]
        return targets, Event(waits=[partial(self._wait, work)], source=self)

    def _wait(self, work: Work[None]) -> None:
        self._unawaited = [other for other in self._unawaited if other is not work]
        work.wait()


_queues: WeakValueDictionary[uc.Group, Queue] = WeakValueDictionary()


def queue_of(group: uc.Group) -> Queue:
    return _queues.setdefault(group, Queue(group))


def _alias(framework: Framework, value: Any) -> Any:
    """A view with no gradient. In Paddle, emptying a tensor also empties its `detach()`."""
    if framework_of(value) is not framework or not value.ndim:
        return value
    return framework.namespace.moveaxis(value.detach(), 0, 0)


def _may_raise(work: Work[None]) -> bool:
    return not work.done() or work.outcome.exception() is not None
