"""Delivers a real signal at each point of a call's path in turn, with no reliance on timing."""

import os
import re
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import unicomm as uc
from unicomm.plugin import Outcome

_OUR_MODULES = ("unicomm", "_unicomm")


class Alarm(
    *(TimeoutError, ConnectionError, BlockingIOError, ValueError, TypeError, KeyError, IndexError),
    *(uc.UnsupportedError, uc.PeerLostError),
):
    """Any `except` clause on the path would catch it."""

    ranks = ()
    latest = None


def unquoted(error):
    """Paddle's engine turns any exception in a backward pass into an OSError that quotes it."""
    quote = re.search(r"(?:Error message in backward.*\n *|\(External\) )(\w+): ", str(error))
    if not quote:
        return error
    return Alarm.latest if quote[1] == "Alarm" else getattr(uc, quote[1])(str(error))


class Scenario(NamedTuple):
    """Each function makes calls on the group, and asserts their results."""

    #: What is interrupted, on rank 0.
    call: Callable
    #: What the ranks do afterwards. It can be told from `call`, so it never pairs with it.
    other: Callable
    #: What a handler does in the middle of `call`. It looks the same, but has other values.
    twin: Callable
    warm_ups: int = 0


class Tracer:
    """Records the points that a function passes, and raises SIGUSR2 on reaching `target`."""

    def __init__(self, event, modules, target=None):
        self.points, self.fired = {}, False
        self._event, self._modules, self._target = event, modules, target

    def run(self, function, *args):
        sys.settrace(self._enter)
        try:
            return function(*args)
        finally:
            sys.settrace(None)

    def _enter(self, frame, event, arg):
        if not frame.f_globals.get("__name__", "").startswith(self._modules):
            return None
        frame.f_trace_opcodes = self._event == "opcode"
        return self._step

    def _step(self, frame, event, arg):
        if event == self._event and not self.fired:
            name = os.path.basename(frame.f_code.co_filename), frame.f_code.co_name
            point = *name, frame.f_lineno, frame.f_lasti if event == "opcode" else None
            self.points[point] = None
            if point == self._target:
                self.fired = True
                del frame  # or this trace function would itself pass for the handler
                signal.raise_signal(signal.SIGUSR2)
        return self._step


def ctrl_c_in(wait):
    """Interrupts `wait()` once it is waiting for another thread, however late it gets there."""

    def handler(number, frame):
        if frame.f_code is Outcome.wait.__code__:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.01)

    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        with pytest.raises(KeyboardInterrupt):
            wait()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def attempt(function, group):
    """Whether it gave the right values. It may give an error instead, but never time out."""
    try:
        function(group)
    except uc.CommError as error:
        if isinstance(error, Alarm | uc.CommTimeoutError):
            raise
        return False
    return True


def interrupt_everywhere(parent, scenario, action, event="line", modules=_OUR_MODULES):
    """Collective on two ranks. `action` is "ctrl-c", "raise" or "call". Returns the points hit."""

    def new_group():
        group = parent.split(0)
        for _ in range(scenario.warm_ups):
            scenario.call(group)
        parent.barrier()  # a send returns before its recv, which must not meet the failure
        return group

    def peer(group):
        with group:
            attempt(scenario.call, group)
            attempt(scenario.other, group)

    for _ in range(2):  # the first also loads what a process needs once
        with new_group() as group:
            (survey := Tracer(event, modules)).run(scenario.call, group)
            group.barrier()
    points = [*survey.points]
    count = uc.broadcast(np.array(len(points)), group=parent)
    if parent.rank == 1:
        # Its waits for a failure overlap the next point's set-up.
        with ThreadPoolExecutor(8) as threads:
            for outcome in [threads.submit(peer, new_group()) for _ in range(count)]:
                outcome.result()
        return None
    hit = []
    for point in points:
        tracer = Tracer(event, modules, point)
        with new_group() as group:
            try:
                _interrupt(group, scenario, action, tracer)
            except BaseException as error:
                raise AssertionError(f"after {action} at {point}") from error
        hit += [point] * tracer.fired
    return hit


def _interrupt(group, scenario, action, tracer):
    error = Alarm.latest = KeyboardInterrupt("now") if action == "ctrl-c" else Alarm("now")
    was_in_call = []

    def handler(number, frame):
        del number, frame  # as many do
        was_in_call.append(group._owner.is_in_call())
        if action != "call":
            raise error
        if was_in_call[0]:
            assert not attempt(scenario.twin, group), "a call ran in the middle of another"
        else:
            attempt(scenario.other, group)

    previous, caught = signal.signal(signal.SIGUSR2, handler), None
    try:
        attempt(lambda group: tracer.run(scenario.call, group), group)
    except (KeyboardInterrupt, Alarm) as escaped:
        caught = escaped
    finally:
        signal.signal(signal.SIGUSR2, previous)
    if tracer.fired and action != "call":
        assert caught is error, "the handler's exception was lost"
        assert error.args == ("now",)
    assert not group._owner.is_in_call()
    if was_in_call == [True]:
        assert not attempt(uc.Group.check, group), "the group lives on"
    attempt(scenario.other, group)
