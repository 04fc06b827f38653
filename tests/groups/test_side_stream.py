"""The order and the lifetimes that a started call keeps on a device, on recorded streams."""

import weakref
from functools import partial

import numpy as np
import pytest

import unicomm as uc
from unicomm._contracts.overlap import StreamCalls
from unicomm.plugin import Device, Streams, framework_of
from unicomm_numpy._framework import NumPy


class Recorded(Streams):
    """A stream is a number, and an event is the stream that it marks."""

    SIDE = 9

    def __init__(self):
        self.now, self.waits, self.reached = 1, [], False
        self.borrowed = set()

    def is_borrowed(self):
        return self.now in self.borrowed

    def new(self):
        return self.SIDE

    def current(self):
        return self.now

    def call_on(self, stream, current, call):
        self.now = stream
        try:
            return call()
        finally:
            self.now = current

    def mark(self, stream):
        return stream

    def hold(self, stream, event):
        self.waits.append((stream, event))

    def is_reached(self, event):
        return self.reached


@pytest.fixture
def device():
    """The streams, the group, and a function that starts a call with some operands."""
    streams, framework = Recorded(), NumPy()
    framework.streams, framework.stream = lambda device: streams, lambda device: streams.now

    def start(call, *operands):
        return group._owner.start_on_device("op", call, framework, Device("fake"), operands)

    with uc.init().split(0) as group:
        yield streams, group, start


def test_the_call_follows_the_caller_and_holds_few_sms(device):
    streams, group, start = device
    peers = group._owner.planner.peers
    work = start(lambda: (streams.now, peers.max_sms))
    assert (streams.now, peers.max_sms, work.done()) == (1, None, False)
    streams.now = 2
    assert work.wait() == (Recorded.SIDE, 20)
    assert streams.waits == [(Recorded.SIDE, 1), (2, Recorded.SIDE)]
    group.configure(max_sms=50)
    assert (start(lambda: peers.max_sms).wait(), peers.max_sms) == (50, 50)


@pytest.mark.parametrize("waiter", [1, 2, None])
def test_an_operand_lives_until_its_memory_may_be_reused(device, waiter):
    streams, _, start = device
    x = np.ones(1)
    work, alive = start(int, x), weakref.ref(x)
    del x
    if waiter:
        streams.now = waiter
        work.wait()
    del work
    start(int)
    assert (alive() is None) == (waiter == 1)
    streams.reached = True
    start(int)
    assert alive() is None


def test_a_borrowed_stream_runs_its_own_call_and_is_never_used_again(device):
    streams, _, start = device
    streams.borrowed = {1}
    assert start(lambda: streams.now).wait() == 1
    assert streams.waits[:2] == [(1, Recorded.SIDE), (Recorded.SIDE, 1)]
    streams.now, streams.waits = 2, []
    assert start(lambda: streams.now).wait() == Recorded.SIDE
    assert streams.waits == [(Recorded.SIDE, 2), (2, Recorded.SIDE)]


def test_a_refused_call_leaves_no_stream_astray(device):
    streams, group, start = device
    with pytest.raises(TypeError, match="must be a tensor"):
        start(lambda: uc.all_reduce(None, group=group))
    assert (streams.now, streams.waits[-1]) == (1, (1, Recorded.SIDE))
    group.check()


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_capture_reports_no_memory_but_keeps_it_and_follows_its_readers(device, is_captured):
    """torch would not reuse reported memory before the end of the capture."""
    streams, _, start = device
    reported = []
    streams.is_capturing = lambda: is_captured
    streams.protect = lambda tensor, stream: not reported.append(stream)
    x = np.ones(1)
    work, alive = start(np.zeros(1).copy, x), weakref.ref(x)
    del x
    assert (alive() is not None) == is_captured
    work.wait()
    assert alive() is None
    streams.now = 2
    work.wait()
    assert reported == ([] if is_captured else [Recorded.SIDE, 1, 2])
    streams.now, streams.waits = 1, []
    start(int)
    assert ((Recorded.SIDE, 2) in streams.waits) == is_captured


@pytest.fixture
def warm(monkeypatch):
    """The streams, the group, an input that its fast path knows, and the reported memory."""
    streams, x, reported = Recorded(), np.arange(3.0), []
    streams._calls = StreamCalls(
        current_id=streams.current,
        probes=((lambda: streams.is_capturing(), False),),
        switch_to=lambda stream: partial(setattr, streams, "now", stream),
        new_event=list,
        record=list.append,
        hold=lambda event, stream: streams.hold(stream, event[-1]),
        query=streams.is_reached,
        protect=lambda tensor, stream: reported.append((tensor, stream)),
    )
    framework = framework_of(x)
    monkeypatch.setattr(framework, "streams", lambda device: streams)
    monkeypatch.setattr(framework, "stream", lambda device: streams.now)
    with uc.init().split(0) as group:
        for _ in range(3):
            call = partial(uc.all_reduce, x, group=group)
            group._owner.start_on_device("op", call, framework, Device("cpu"), [x]).wait()
        streams.waits.clear()
        yield streams, group, x, reported


@pytest.mark.parametrize("waiter", [1, 2, None])
def test_a_repeated_start_keeps_the_order_and_the_memory(warm, waiter):
    streams, group, x, reported = warm
    work = uc.start(uc.all_reduce, x, group=group)
    assert (streams.now, group._owner.planner.peers.max_sms, work.done()) == (1, None, False)
    if waiter:
        streams.now = waiter
        assert work.wait().tolist() == [0, 1, 2]
    del work
    assert streams.waits == [(Recorded.SIDE, 1), *[(waiter, Recorded.SIDE)] * bool(waiter)]
    of_result = {1: [], 2: [2, Recorded.SIDE], None: [Recorded.SIDE]}[waiter]
    found = [(tensor is x, stream) for tensor, stream in reported]
    assert found == [(True, Recorded.SIDE), *((False, stream) for stream in of_result)]


@pytest.mark.parametrize("change", ["stream", "capture"])
def test_an_unusual_start_is_left_to_python(warm, change):
    streams, group, x, reported = warm
    streams.now, streams.is_capturing = 1 + (change == "stream"), lambda: change == "capture"
    assert uc.start(uc.all_reduce, x, group=group).wait().tolist() == [0, 1, 2]
    assert not reported


def test_a_repeated_start_leaves_a_failure_to_its_wait(warm):
    streams, group, x, _ = warm
    group.abort()
    work = uc.start(uc.all_reduce, x, group=group)
    assert streams.now == 1
    with pytest.raises(uc.PeerLostError):
        work.wait()
