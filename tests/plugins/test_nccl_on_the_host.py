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
from _unicomm_shared.gpu.batching import batch_of, open_batch
from jobs import wait_until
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


SUCCESS, REMOTE_ERROR, IN_PROGRESS = 0, 6, 7


@pytest.fixture
def nccl(monkeypatch):
    results = SimpleNamespace(Success=SUCCESS, InProgress=IN_PROGRESS)
    nccl = mock.Mock(NCCLError=OSError, Result=results)
    nccl.get_unique_id.return_value, nccl.comm_get_async_error.return_value = b"id", SUCCESS
    nccl.Config.return_value.version, nccl.get_version.return_value = 23207, 22809
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "0")  # which has more states to test
    return nccl


@pytest.fixture
def marks(monkeypatch):
    """Those before and after each call. Only `reach` looks at them."""
    made = []

    def mark(stream):
        made.append(mock.Mock(**{"is_pending.return_value": True}))
        return made[-1]

    monkeypatch.setattr("unicomm_nccl._progress.Mark", mark)
    monkeypatch.setattr("unicomm_nccl._progress.Progress._watch", lambda self: None)
    return made


@pytest.fixture
def connect(monkeypatch, nccl, marks):
    """Makes a communicator of rank 0."""
    monkeypatch.setattr("_unicomm_shared.gpu.streams.gpu", lambda ordinal: contextlib.nullcontext())
    with mock.patch.dict(sys.modules, {"nccl": mock.Mock(), "nccl.bindings": mock.Mock(nccl=nccl)}):
        for name in ("_communicator", "_handle"):
            sys.modules.pop(f"unicomm_nccl.{name}", None)
        module = importlib.import_module("unicomm_nccl._communicator")
        sys.modules["unicomm_nccl._handle"]._FREE_SECONDS = 0.2
    module.capture_of = lambda stream: None
    module.Replays = lambda gpu: mock.Mock(**{"stuck.return_value": None})

    def connect(**members):
        peers = mock.Mock(rank=0, size=2, names=[0, 1], timeout=60, gather=lambda x: [x] * 2)
        peers.timeout_error = lambda late: uc.CommTimeoutError("rank 1 did not arrive", late)
        peers.awaited.return_value, peers.is_closing = lambda: True, False
        peers.configure_mock(**members)
        communicator = module.Communicator(peers, mock.Mock())
        aborts.callback(communicator.abort)
        return communicator

    connect.Message = module.Message
    with contextlib.ExitStack() as aborts:
        yield connect


@pytest.fixture
def host(connect, nccl, marks):
    return connect(), nccl, marks


def reach(communicator, marks):
    for mark in marks:
        mark.is_pending.return_value = False
    communicator._progress.look()


def freed(communicator):
    return communicator._handle._freed.wait(60)


def endings(nccl):
    """The calls that ended the communicator, in their order."""
    names = [name for name, *_ in nccl.method_calls]
    return [name for name in names if name in ("comm_finalize", "comm_destroy", "comm_abort")]


@pytest.mark.parametrize(
    ("kinds", "finished", "hint"),
    [
        (["send"], 0, "two ranks must not both send first"),
        (["send", "recv"], 0, "two ranks must not both send first"),
        (["send", "recv"], 1, "still waiting for its send"),
        (["recv"], 0, "still waiting for its send"),
        (["collective"] * 3, 1, "has begun on the device of rank 0"),
    ],
)
def test_the_oldest_unfinished_call_times_out(host, kinds, finished, hint):
    communicator, _, marks = host
    for kind in kinds:
        communicator.queue(lambda: None, 0, kind)
    reach(communicator, marks[: 2 * finished + 1])
    assert communicator.fault() is None
    communicator.peers.timeout = -1
    error = communicator.fault()
    assert (type(error), error.ranks) == (uc.CommTimeoutError, [1])
    assert hint in str(error)
    assert ("two ranks must not both send first" in str(error)) == (kinds[finished] == "send")
    reach(communicator, marks)
    assert communicator.fault() is None


def test_a_wait_for_a_rank_that_nccl_has_yet_to_connect_is_counted(host):
    communicator, _, marks = host

    def connects():
        reach(communicator, marks)
        time.sleep(0.25)
        assert communicator.fault() is None

    communicator.queue(connects, 0)
    (missing, seconds), options = communicator.peers.note_wait.call_args
    assert (missing, seconds >= 0.25, options) == ([1], True, {"only_absent": True})


@pytest.mark.parametrize("then", ["its own wait", "a send", "synchronize"])
def test_a_receive_is_timed_only_once_someone_waits(host, then):
    (communicator, _, marks), waiters = host, []
    communicator.peers.timeout = -1
    with mock.patch.object(communicator.peers, "awaited", return_value=lambda: bool(waiters)):
        communicator.queue(lambda: None, 0, "recv")
    reach(communicator, marks[:1])
    assert communicator.fault() is None
    if then == "a send":
        communicator.queue(lambda: None, 0, "send")
    else:
        communicator.synchronize() if then == "synchronize" else waiters.append(True)
    reach(communicator, [])
    assert "still waiting for its send" in str(communicator.fault())


@pytest.mark.parametrize("has_come", [False, True])
def test_closing_ends_a_receive_whose_message_is_not_coming(host, monkeypatch, has_come):
    communicator, nccl, marks = host
    monkeypatch.setattr("unicomm_nccl._progress._STALLED_SECONDS", 0.01)
    communicator.peers.configure_mock(is_closing=True, awaited=lambda: bool)
    communicator.queue(lambda: None, 0, "recv")
    reach(communicator, marks[: 1 + has_come])
    communicator.synchronize()
    communicator.close()
    assert freed(communicator)
    assert ("comm_abort" in endings(nccl)) != has_come


def test_the_work_before_a_call_is_not_timed(host):
    communicator, _, marks = host
    communicator.queue(lambda: None, 0)
    communicator.peers.timeout = -1
    reach(communicator, [])
    assert communicator.fault() is None
    reach(communicator, marks[:1])
    assert isinstance(communicator.fault(), uc.CommTimeoutError)


def test_a_suspended_job_has_no_overdue_call(host, monkeypatch):
    communicator, _, marks = host
    clock = uc._system.clock
    communicator.queue(lambda: None, 0, "recv")
    reach(communicator, marks[:1])
    assert communicator.fault() is None
    # The clock's own record is put back afterwards.
    monkeypatch.setattr(clock, "_gaps", clock._gaps.copy())
    monkeypatch.setattr(clock, "_last_look", clock._last_look)
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3600)
    assert communicator.fault() is None


def test_a_call_returns_only_once_nccl_has_queued_it(host):
    communicator, nccl, _ = host
    assert nccl.Config.return_value.blocking == 0
    states = [IN_PROGRESS] * 5 + [SUCCESS, IN_PROGRESS, REMOTE_ERROR, REMOTE_ERROR]
    nccl.comm_get_async_error.side_effect = lambda comm: states.pop(0)
    nccl.get_error_string.return_value = "the peer is gone"
    communicator.queue(lambda: None, 0)
    assert len(states) == 3
    with pytest.raises(uc.CommError, match="NCCL failed on rank 0: the peer is gone"):
        communicator.queue(lambda: None, 0)


def test_a_second_thread_waits_until_nccl_has_queued_the_firsts_call(host):
    communicator, nccl, _ = host
    state, seen = nccl.comm_get_async_error, []
    receive = functools.partial(communicator.queue, lambda: seen.append(state()), 0, "recv")
    receiving = threading.Thread(target=receive)

    def send():
        state.return_value = IN_PROGRESS
        receiving.start()
        threading.Timer(0.1, setattr, (state, "return_value", SUCCESS)).start()

    communicator.queue(send, 0, "send")
    receiving.join()
    assert seen == [SUCCESS]


def test_an_abort_ends_a_call_that_waits_to_connect(host):
    communicator, nccl, _ = host
    nccl.comm_get_async_error.return_value = IN_PROGRESS
    with pytest.raises(uc.CommError, match="aborted"):
        communicator.queue(threading.Timer(0.05, communicator.abort).start, 0)
    assert freed(communicator)
    assert endings(nccl) == ["comm_abort"]


@pytest.mark.parametrize("interrupted", ["call", "look for faults"])
def test_an_abort_waits_for_the_thread_that_is_inside_nccl(host, interrupted):
    communicator, nccl, _ = host
    aborted = threading.Event()
    nccl.comm_abort.side_effect = lambda comm: aborted.set()

    def abort_from_a_handler(*arguments):
        communicator.abort()
        assert communicator.fault() is None
        assert not aborted.wait(0.1), "the handle was freed while in use"
        return SUCCESS

    if interrupted == "call":
        with pytest.raises(uc.CommError, match="aborted"):
            communicator.queue(abort_from_a_handler, 0)
    else:
        nccl.comm_get_async_error.side_effect = abort_from_a_handler
        assert communicator.fault() is None
    communicator.close()
    assert aborted.wait(60)
    nccl.comm_abort.assert_called_once_with(communicator.comm)
    with pytest.raises(uc.CommError, match="aborted"):
        communicator.queue(lambda: pytest.fail("a call entered NCCL after the abort"), 0)


@pytest.mark.parametrize(
    ("states", "timeout", "ending"),
    [
        ([IN_PROGRESS, IN_PROGRESS, SUCCESS], 60, "comm_destroy"),
        ([IN_PROGRESS, REMOTE_ERROR], 60, "comm_abort"),
        (itertools.repeat(IN_PROGRESS), 0.05, "comm_abort"),
    ],
    ids=["healthy", "error", "deadline"],
)
def test_closing_flushes_and_aborts_only_if_that_fails(host, states, timeout, ending):
    communicator, nccl, _ = host
    nccl.comm_get_async_error.side_effect, communicator.peers.timeout = states, timeout
    communicator.close()
    assert freed(communicator)
    assert endings(nccl) == ["comm_finalize", ending]


@pytest.mark.parametrize("is_in_graph", [False, True])
def test_the_exit_waits_for_a_slow_flush_unless_a_graph_holds_it_up(host, monkeypatch, is_in_graph):
    communicator, nccl, _ = host
    monkeypatch.delattr(sys, "last_value", raising=False)  # pytest sets it after a failure
    communicator._handle.is_in_graph = is_in_graph
    nccl.comm_get_async_error.return_value = IN_PROGRESS
    communicator.close()
    assert wait_until(lambda: endings(nccl)) == ["comm_finalize"]
    exiting = threading.Thread(target=communicator._handle._at_exit)
    exiting.start()
    exiting.join(60 if is_in_graph else 0.3)
    assert exiting.is_alive() != is_in_graph
    nccl.comm_get_async_error.return_value = SUCCESS
    exiting.join()
    assert freed(communicator)
    assert endings(nccl) == ["comm_finalize", "comm_destroy"]


def test_by_default_a_call_blocks_and_is_ended_by_the_abort(connect, nccl, monkeypatch):
    monkeypatch.delenv("NCCL_COMM_BLOCKING")
    communicator, aborted = connect(), threading.Event()
    assert nccl.Config.return_value.blocking == 1
    nccl.comm_abort.side_effect = lambda comm: aborted.set()

    def block():
        threading.Thread(target=lambda: communicator.fault() or communicator.abort()).start()
        assert aborted.wait(60)

    with pytest.raises(uc.CommError, match="aborted"):
        communicator.queue(block, 0)


def test_a_blocked_connection_ends_with_the_group_and_is_freed_later(connect, nccl, monkeypatch):
    monkeypatch.delenv("NCCL_COMM_BLOCKING")
    peers_came, aborted = threading.Event(), threading.Event()
    nccl.comm_init_rank_scalable.side_effect = lambda *place: peers_came.wait(60)
    nccl.comm_abort.side_effect = lambda comm: aborted.set()
    with pytest.raises(uc.PeerLostError):
        connect(check=mock.Mock(side_effect=uc.PeerLostError("rank 1 has exited")))
    peers_came.set()
    assert aborted.wait(60)


def test_a_batch_is_one_group_unless_a_message_is_staged(connect, nccl):
    first, second = connect(), connect()

    def queued(*addresses):
        nccl.reset_mock()
        with batch_of({10, 20, 30}):
            for communicator, address in zip((first, second, first), addresses, strict=True):
                send = functools.partial(nccl.send, address)
                message = connect.Message(communicator, send, 0, "send")
                open_batch().add(message, address, communicator.queue_as_one_group)
        calls = [call for call in nccl.method_calls if call[0] != "comm_get_async_error"]
        return [arguments[0] if arguments else name for name, arguments, _ in calls]

    start, end = "group_start", "group_end"
    assert queued(10, 20, 30) == [start, 10, 20, 30, end]
    assert queued(10, 99, 30) == [start, 10, 99, end, start, 30, end]
    second.abort()
    with pytest.raises(uc.CommError, match="aborted"):
        queued(10, 20, 30)
    nccl.group_start.assert_not_called()
