"""Puts DeepEP's calls into the group's queue, or makes them in place.

`uc.start` alone does not fit. DeepEP hands out results before they are filled, and a call may start
from an earlier point than the end of the current stream.
"""

from __future__ import annotations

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
    enqueue,
    framework_of,
    must_run_at_once,
    together,
)

from .events import Event, streams_of

#: It takes the operands, and returns dense tensors.
Step = Callable[..., Sequence[Tensor]]

#: In the place of a started call's usual bound.
_ALL_SMS = 1 << 16


class Schedule(NamedTuple):
    """When a call runs, and on how much of a GPU."""

    after: Event | None
    is_async: bool
    max_sms: int | None = None


class Scheduler:
    """All buffers of a group share one, as they share its stream."""

    def __init__(self, group: uc.Group) -> None:
        self.group = group
        #: After all asynchronous calls so far.
        self.end = Event()
        self._last_was_in_place = False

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
        on_cpu, after = device.type == "cpu", schedule.after
        is_async = schedule.is_async and not must_run_at_once(framework, device, tensors)
        # DeepEP has no gradients. And before another thread reads a tensor, its owner may empty it.
        if framework.needs_grad(tensors) or (on_cpu and is_async):
            operands = [_alias(framework, each) for each in operands]
        call = partial(step, *operands)

        if is_async and (streams := streams_of(operands[0])):
            return self._on_stream(streams, name, call, operands, schedule)
        if after and not (is_async and after.group is self.group):
            after.current_stream_wait()
        if is_async and on_cpu and results:
            return self._on_thread(framework, name, call, [*map(framework.empty, results())])
        self.note_use_in_place()
        made = together(self.group, name, call, schedule.max_sms)
        return made, Event() if schedule.is_async else None

    def note_use_in_place(self) -> None:
        """The current stream reads a handle, whose memory may return to the other stream's pool."""
        self._last_was_in_place = True

    def stream(self, streams: Streams, probe: Tensor) -> Any:
        """The communication stream of the probe's device."""
        if self.end.streams is None:
            self._on_stream(streams, "get_comm_stream", list, [probe], Schedule(None, True))
            self.end.current_stream_wait()  # a capture cannot end with a stream astray
        return self.end.stream()

    def _on_stream(
        self,
        streams: Streams,
        name: str,
        call: Callable[[], Sequence[Tensor]],
        operands: Sequence[Any],
        schedule: Schedule,
    ) -> tuple[Sequence[Tensor], Event]:
        after, mark = schedule.after, None
        if after and after.streams and not self._last_was_in_place:
            mark = after.mark()
        elif after and after.group is not self.group:
            after.current_stream_wait()
        self._last_was_in_place = False
        made: list[Tensor] = []

        def make() -> tuple[()]:
            """The work gets no result to hold, as events and handles outlive the rows."""
            made.extend(call())
            return ()

        given = [each for each in operands if each is not None]
        work = enqueue(
            self.group, name, make, given, max_sms=schedule.max_sms or _ALL_SMS, after=mark
        )
        work.outcome.result()
        # The caller may wait only for a later call. In a graph, later calls follow its stream.
        if not (work.is_captured or streams.is_borrowed()):
            current = streams.current()
            for tensor in made:
                streams.protect(tensor, current)
        self.end = Event(streams, work=work, group=self.group)
        return made, self.end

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
        self.end = Event(work=work, group=self.group)
        return targets, self.end


_schedulers: WeakValueDictionary[uc.Group, Scheduler] = WeakValueDictionary()


def scheduler_of(group: uc.Group) -> Scheduler:
    return _schedulers.setdefault(group, Scheduler(group))


def _alias(framework: Framework, value: Any) -> Any:
    """A view with no gradient. In Paddle, emptying a tensor also empties its `detach()`."""
    if framework_of(value) is not framework or not value.ndim:
        return value
    return framework.namespace.moveaxis(value.detach(), 0, 0)
