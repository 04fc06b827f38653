"""The device side of the shared process group, with float64 arrays standing for device tensors."""

import contextlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unicomm as uc
from _unicomm_shared.process_group import Collectives, Communicator, Toolkit
from ranks import TIMEOUT_SECONDS
from unicomm.plugin import Device, Streams, sibling
from unicomm_numpy._framework import NumPy

pytestmark = [pytest.mark.frameworks("numpy"), pytest.mark.sizes(2)]

LARGE = 600_000  # elements: more than any buffer holds


class Recorded(Streams):
    """A stream is a number, of which each thread has a current one. An event is its stream."""

    def __init__(self):
        self.waits, self.reached, self._made, self._now = [], False, 0, {}

    def new(self):
        self._made += 1
        return self._made

    def current(self):
        return self._now.get(threading.get_ident(), 0)

    def call_on(self, stream, current, call):
        self._now[threading.get_ident()] = stream
        try:
            return call()
        finally:
            self._now[threading.get_ident()] = current

    def mark(self, stream):
        return stream

    def hold(self, stream, event):
        self.waits.append((stream, event))

    def is_reached(self, event):
        return self.reached


class Pretending(Toolkit):
    unrecorded = staticmethod(contextlib.nullcontext)
    to_host, from_host = staticmethod(np.copy), staticmethod(np.copyto)

    def __init__(self):
        super().__init__(NumPy())
        self.framework.device = lambda x: Device("fake" if x.dtype == np.float64 else "cpu")
        self.recorded = Recorded()

    def streams(self, device):
        return self.recorded


@contextlib.contextmanager
def opened(me):
    toolkit = Pretending()
    communicator = Communicator(me.group.split(0), toolkit, TIMEOUT_SECONDS)
    try:
        yield communicator, toolkit.recorded
        me.group.barrier()
    finally:
        communicator.abort()


def test_cpu_and_device_collectives_have_separate_orders(me):
    with opened(me) as (communicator, _):
        on_cpu, on_device = np.full(3, me.rank + 1, "f4"), np.full(5, me.rank + 10, "f8")
        first, second = (on_cpu, on_device) if me.rank else (on_device, on_cpu)
        # In one order, each rank's first call would meet the other's of another dtype.
        with ThreadPoolExecutor(1) as thread:
            entered = threading.Event()

            def announced(order, outputs, inputs):
                entered.set()
                order.all_reduce(outputs, inputs, "sum")

            communicator.barrier(on_device=True).wait()
            waiting = thread.submit(communicator.call, announced, [first], [])
            assert entered.wait(TIMEOUT_SECONDS)
            me.group.barrier()
            communicator.call(Collectives.all_reduce, [second], [], "sum")
            waiting.result()
        assert (on_cpu.tolist(), on_device.tolist()) == ([3] * 3, [21] * 5)


def test_a_barrier_in_one_order_waits_for_the_other(me):
    with opened(me) as (communicator, _):
        communicator.barrier(on_device=True).wait()
        x = np.ones(1, "f4")
        if me.rank == 0:
            communicator.start(Collectives.all_reduce, [x], [], "sum")
        barrier = communicator.barrier(on_device=True)
        if me.rank == 1:
            with pytest.raises(uc.CommTimeoutError):
                barrier.wait(0.1)
            communicator.call(Collectives.all_reduce, [x], [], "sum")
        barrier.wait()
        assert x.tolist() == [2]


def test_each_direction_has_its_own_stream_and_keeps_its_tensor(me):
    with opened(me) as (communicator, streams):
        peer, sent, found = 1 - me.rank, np.full(LARGE, me.rank + 1.0), np.zeros(LARGE)
        communicator.begin_batch()
        communicator.recv(found, peer)
        communicator.send(sent, peer)
        batch, alive = communicator.end_batch(), weakref.ref(sent)
        del sent
        for work in batch:
            work.wait()
        assert (found == peer + 1).all()
        assert sorted(streams.waits) == [(0, 1), (0, 2), (1, 0), (2, 0)]
        assert (any(work.done() for work in batch), alive() is None) == (False, False)
        streams.reached = True
        assert all(work.done() for work in batch)
        for rank in (0, 1):
            (communicator.send if rank == me.rank else communicator.recv)(found[:1], peer).wait()
        assert alive() is None


def test_a_failure_of_the_parent_ends_the_wait_for_a_sibling(me):
    with me.group.split(0) as group:
        with sibling(group, "reversed", [1, 0]) as other:
            assert uc.all_gather(np.array([me.rank]), group=other).tolist() == [1, 0]
        if me.rank:
            group.abort("gave up")
        else:
            with pytest.raises(uc.PeerLostError, match="rank 1 gave up"):
                sibling(group, "lonely", [0, 1])
        me.group.barrier()
