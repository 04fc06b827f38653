"""What the `nccl` backend does on the host, with stand-ins for NCCL and the GPU."""

import contextlib
import functools
import importlib
import itertools
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest

import unicomm as uc
from unicomm_nccl._grouping import as_one_group

pytestmark = pytest.mark.cpu_only


@contextlib.contextmanager
def interrupted_at(instruction):
    """Raises KeyboardInterrupt before that instruction of `as_one_group`."""
    counter = itertools.count()

    def trace(frame, event, argument):
        if frame.f_code is not as_one_group.__code__:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == instruction:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs to know before tracing starts
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def test_an_interrupt_at_any_instruction_leaves_no_group_open():
    names, seen = ("start", "send", "recv", "end"), set()
    for instruction in itertools.count():
        made = []
        start, *transfers, end = (functools.partial(made.append, name) for name in names)
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(instruction):
            as_one_group(start, transfers, end)
            break
        seen.add(tuple(made))
    assert seen == {(), names}
    assert tuple(made) == names


@pytest.mark.parametrize(
    ("failing", "expected"), [(0, []), (1, [0, 3]), (2, [0, 1, 3]), (3, [0, 1, 2])]
)
def test_a_group_that_has_started_ends_once_after_an_error(failing, expected):
    made = []
    calls = [functools.partial(made.append, index) for index in range(4)]
    calls[failing] = fails = mock.Mock(side_effect=OSError)
    with pytest.raises(OSError):  # noqa: PT011
        as_one_group(calls[0], calls[1:3], calls[3])
    assert (made, fails.call_count) == (expected, 1)


@pytest.fixture
def host(monkeypatch):
    """A communicator of rank 0, its NCCL, and the marks at the ends of its messages."""
    nccl = mock.Mock(NCCLError=OSError, Result=SimpleNamespace(Success=0, InProgress=7))
    nccl.get_unique_id.return_value, nccl.comm_get_async_error.return_value = b"id", 0
    peers = mock.Mock(rank=0, size=2, timeout=60, gather=lambda value: [value] * 2)
    peers.timeout_error = lambda late: uc.CommTimeoutError("rank 1 did not arrive", late)
    marks = []

    def mark(stream):
        marks.append(mock.Mock(**{"is_pending.return_value": True}))
        return marks[-1]

    monkeypatch.setitem(sys.modules, "nccl", mock.Mock())
    monkeypatch.setitem(sys.modules, "nccl.bindings", mock.Mock(nccl=nccl))
    monkeypatch.delitem(sys.modules, "unicomm_nccl._communicator", raising=False)
    monkeypatch.setattr("_unicomm_gpu.streams.gpu", lambda ordinal: contextlib.nullcontext())
    module = importlib.import_module("unicomm_nccl._communicator")
    module.Mark, module.capture_of = mark, lambda stream: None
    yield module.Communicator(peers, mock.Mock()), nccl, marks
    del sys.modules[module.__name__]


@pytest.mark.parametrize(
    ("ops", "finished", "blames_a_send"),
    [
        (["send"], 0, True),
        (["send", "recv"], 0, True),
        (["send", "recv"], 1, False),
        (["recv"], 0, False),
    ],
)
def test_an_overdue_message_tells_of_a_send_that_waits(host, ops, finished, blames_a_send):
    communicator, _, marks = host
    for op in ops:
        with communicator.timing_message(op, 1, 0):
            pass
    for mark in marks[:finished]:
        mark.is_pending.return_value = False
    assert communicator.fault() is None
    communicator.peers.timeout = -1
    error = communicator.fault()
    assert (type(error), error.ranks) == (uc.CommTimeoutError, [1])
    assert ("two ranks must not both send first" in str(error)) == blames_a_send
    marks[-1].is_pending.return_value = False
    assert communicator.fault() is None


def test_a_suspended_job_has_no_overdue_message(host, monkeypatch):
    communicator, *_ = host
    clock = uc._system.clock
    with communicator.timing_message("recv", 1, 0):
        assert communicator.fault() is None
    # The clock's own record is put back afterwards.
    monkeypatch.setattr(clock, "_gaps", clock._gaps.copy())
    monkeypatch.setattr(clock, "_last_look", clock._last_look)
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3600)
    assert communicator.fault() is None


def test_a_handler_may_abort_in_the_middle_of_a_look_for_faults(host):
    communicator, nccl, _ = host
    freed = threading.Event()
    nccl.comm_abort.side_effect = lambda comm: freed.set()

    def interrupted_look(comm):
        communicator.abort()
        assert communicator.fault() is None
        assert not freed.wait(0.1), "the handle was freed while in use"
        return 0

    nccl.comm_get_async_error.side_effect = interrupted_look
    assert communicator.fault() is None
    communicator.close()
    assert freed.wait(60)
    nccl.comm_abort.assert_called_once_with(nccl.comm_init_rank_scalable.return_value)
    with pytest.raises(uc.CommError, match="aborted"), communicator.calling():
        pass
