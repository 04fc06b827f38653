"""What a started call promises, from its start to the process's exit."""

import contextlib
import functools
import signal
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import unicomm as uc
from interrupting import ctrl_c_in
from jobs import blame, wait_until
from ranks import TIMEOUT_SECONDS
from unicomm._system.interrupts import is_interrupt, is_unwinding
from unicomm.plugin import enqueue, refuse

pytestmark = [pytest.mark.cpu_only, pytest.mark.sizes(2), pytest.mark.frameworks("numpy")]

LARGE = np.arange(1 << 20)  # more than any buffer holds


@contextlib.contextmanager
def before_the_peer(me, group):
    """What rank 0 starts inside cannot run before the block has ended."""
    if me.rank == 1:
        me.group.barrier()
    first = uc.start(uc.all_reduce, np.ones(1), group=group)
    yield
    if me.rank == 0:
        me.group.barrier()
    first.wait()


def start_refused(group):
    return enqueue(group, "mine", functools.partial(refuse, group, "mine", "it is bad"))


def test_lists_and_sizes_are_those_at_the_start(me):
    with me.group.split(0) as group:
        bucket, outs, sizes, works = [], [], np.array([1, 2]), []
        with before_the_peer(me, group):
            for step in range(3):
                bucket[:] = np.full(2, step), np.full(2, -step)
                outs[:] = np.zeros((2, 2), int)
                works.append(uc.start(uc.all_to_all, bucket, out=outs, group=group))
            gathered = uc.start(uc.all_gather, np.ones(1 + me.rank), sizes=sizes, group=group)
            forms = [sizes[:1].reshape(()), sizes[1:].reshape(())], iter(sizes)
            shares = [uc.start(uc.reduce_scatter, np.ones(3), sizes=f, group=group) for f in forms]
            bucket.clear(), outs.clear(), sizes.fill(7)
        assert [work.wait()[1].tolist() for work in works] == [[0, 0], [-1, -1], [-2, -2]]
        assert gathered.wait().tolist() == [1] * 3
        assert [share.wait().tolist() for share in shares] == [[2] * (1 + me.rank)] * 2


def test_a_group_becomes_deterministic_after_the_calls_that_were_started(me):
    for _ in range(3):
        with me.group.split(0) as group:
            work = uc.start(uc.all_reduce, np.ones(1), group=group)
            if me.rank == 0:
                wait_until(lambda: group._owner.monitor.calls)
            uc.adopt(group, deterministic=True)
            assert work.wait() == 2


def test_naming_the_settings_again_waits_for_no_started_call(me):
    with uc.adopt(me.group.split(0), deterministic=True) as group, before_the_peer(me, group):
        wait_until(lambda: group._owner.monitor.calls)
        uc.adopt(group, timeout=TIMEOUT_SECONDS, deterministic=True)


def test_threads_that_start_at_once_leave_no_thread_behind(me):
    def start(group, both):
        both.wait()
        uc.start(uc.all_reduce, np.ones(1), group=group).wait()

    before = set(threading.enumerate())
    for _ in range(3):
        with me.group.split(0) as group, ThreadPoolExecutor(2) as threads:
            [*threads.map(start, [group] * 2, [threading.Barrier(2)] * 2)]
    wait_until(lambda: before.issuperset(threading.enumerate()))


@pytest.mark.frameworks("numpy", "torch", "paddle")
def test_an_input_may_get_other_data(me):
    with me.group.split(0) as group:
        x = me.tensor(np.arange(4, dtype=np.float32))
        with before_the_peer(me, group):
            work = uc.start(uc.all_reduce, x, group=group)
            if isinstance(x, np.ndarray):
                x.shape = 2, 2
            elif hasattr(x, "_clear_to_zero_allocation"):
                x._clear_to_zero_allocation()
            else:
                x.data = x.new_zeros(1)
        assert work.wait().tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("then", ["call", "barrier", "check", "wait", "close"])
def test_an_error_that_nobody_waits_for_is_raised_once(me, then):
    def total():
        return uc.all_reduce(np.ones(1), group=group).item()

    with me.group.split(0) as group:
        total(), total(), total()  # so that the next is on the fast path
        start_refused(group)
        later = {"call": total, "wait": lambda: uc.start(uc.all_reduce, LARGE, group=group).wait()}
        with pytest.raises(ValueError, match="mine: it is bad"):
            (later.get(then) or getattr(group, then))()
        assert then == "close" or total() == 2


def test_an_error_that_was_waited_for_is_not_raised_again(me):
    with me.group.split(0) as group:
        with pytest.raises(ValueError, match="it is bad"):
            start_refused(group).wait()
        assert isinstance(start_refused(group).outcome.exception(), ValueError)
        group.barrier()


def test_an_exception_under_way_is_not_hidden_and_the_error_is_logged(me):
    with mock.patch("unicomm._groups.owner.log") as log:
        with contextlib.suppress(ZeroDivisionError), me.group.split(0) as group:
            wait_until(start_refused(group).done)
            raise ZeroDivisionError
        assert "it is bad" in str(log.error.call_args)


def test_close_raises_a_failure_only_if_nothing_else_has(me):
    for has_seen in (False, True):
        group = me.group.split(0)
        works = [uc.start(uc.all_reduce, np.ones(1 + me.rank), group=group) for _ in range(2)]
        with pytest.raises(uc.MismatchError):
            (works[0].wait if has_seen else group.close)()
        group.close()


def test_close_takes_a_message_that_has_come_or_is_coming(me):
    for message in [np.ones(3)] * 5 + [LARGE]:
        inbox = np.zeros_like(message)
        with me.group.split(0) as group:
            if me.rank == 0:
                sending = uc.start(uc.send, message, 1, group=group)
                wait_until(lambda work=sending: work.done() or work._queue.count)
            me.group.barrier()
            if me.rank == 1:
                uc.start(uc.recv, inbox, 0, group=group)
        assert me.rank == 0 or (inbox == message).all()


@pytest.mark.parametrize("op", [uc.all_reduce, uc.send], ids=["all_reduce", "send"])
def test_an_exception_does_not_wait(me, op):
    """The group's timeout is beyond any test's."""
    group = uc.adopt(me.group.split(0), timeout=1e6)
    if me.rank == 0:
        with contextlib.suppress(ZeroDivisionError), group:
            uc.start(op, LARGE, *[1] * (op is uc.send), group=group)
            raise ZeroDivisionError
    me.group.barrier()
    if me.rank == 1:
        with pytest.raises(uc.PeerLostError, match="rank 0 left started calls"), group:
            group.barrier()


def test_a_close_after_a_handled_error_delivers(me):
    group = me.group.split(0)
    if me.rank == 0:
        try:
            uc.start(uc.send, LARGE, 1, group=group)
            raise ZeroDivisionError
        except ZeroDivisionError:
            group.close()
    else:
        time.sleep(1.3)  # longer than an exception would wait
        with group:
            assert (uc.recv(np.empty_like(LARGE), 0, group=group) == LARGE).all()


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ("finally:\n  look()", True),
        (
            "finally:\n  for _ in 'a':\n    if look: look()\n  try: int()\n  except OSError: pass",
            True,
        ),
        ("except OSError as error:\n  look()\n  raise", True),
        ("except OSError:\n  with ExitStack() as s:\n    s.callback(look)\n    1 / 0", True),
        ("except OSError as error:\n  look()", False),
        ("except:\n  look()\n  if not look: raise", False),
        ("except OSError:\n  with ExitStack() as s:\n    s.callback(look)", False),
    ],
)
@pytest.mark.parametrize("in_function", [False, True])
def test_an_exception_is_on_its_way_only_if_it_must_go_on(block, expected, in_function):
    source, seen = f"try:\n  raise OSError\n{block}", []
    if in_function:
        source = f"def main():\n{textwrap.indent(source, '  ')}\nmain()"
    names = {"look": lambda: seen.append(is_unwinding()), "ExitStack": contextlib.ExitStack}
    with contextlib.suppress(OSError, ZeroDivisionError):
        exec(source, names)
    assert seen == [expected]


def test_a_generator_that_is_left_early_ends_cleanly():
    def batches():
        try:
            yield
        finally:
            seen.append(is_unwinding())

    seen = []
    next(batches())
    assert seen == [False]


@pytest.mark.parametrize("waiter", ["wait", "recv"])
def test_a_receive_times_out_only_once_someone_waits(me, waiter):
    with me.group.split(0) as group:
        if me.rank == 1:
            uc.adopt(group, timeout=0.2)
            first, second = (uc.start(uc.recv, np.zeros(1), 0, group=group) for _ in range(2))
            time.sleep(0.5)
        me.group.barrier()
        if me.rank == 0:
            uc.send(np.ones(1), 1, group=group)
        else:
            wait_until(first.done)
            assert first.wait() == 1
            with pytest.raises(uc.CommTimeoutError):
                second.wait() if waiter == "wait" else uc.recv(np.zeros(1), 0, group=group)
        me.group.barrier()


def test_an_interrupted_wait_for_a_receive_fails_the_group(me):
    with me.group.split(0) as group:
        if me.rank == 0:
            work = uc.start(uc.recv, np.zeros(1), 1, group=group)
            wait_until(lambda: work._queue.count)  # the lane's thread has it
            ctrl_c_in(work.wait)
            with pytest.raises(uc.PeerLostError, match="KeyboardInterrupt"):
                uc.recv(np.zeros(1), 1, group=group)
        me.group.barrier()


@pytest.mark.sizes(3)
def test_a_subgroup_forms_beside_a_started_call(me):
    with me.group.split(0) as group:
        if me.rank == 0:
            work = uc.start(uc.all_reduce, np.ones(1), group=group)
            wait_until(lambda: group._owner.monitor.calls)
        if me.rank < 2:
            with group.subgroup((0, 1)) as pair:
                assert uc.all_reduce(np.ones(1), group=pair) == 2
        assert (uc.all_reduce(np.ones(1), group=group) if me.rank else work.wait()) == 3


def rebinds(number, frame):
    number = frame = None
    raise ValueError(number, frame)


def removes_itself(number, frame):
    signal.signal(number, signal.SIG_IGN)
    del number, frame
    raise ValueError


def takes_any(*arguments):
    arguments = ()
    raise ValueError(arguments)


class Object:
    def __call__(self, *arguments):
        del arguments
        raise ValueError

    def method(self, tag, number, frame):
        frame = frame.f_back
        raise ValueError(frame)


@pytest.mark.sizes(1)
def test_a_handler_is_known_whatever_it_does_with_its_arguments(me):
    previous = signal.getsignal(signal.SIGUSR2)
    handlers = rebinds, removes_itself, takes_any, Object(), functools.partial(Object().method, 0)
    try:
        for handler in handlers:
            signal.signal(signal.SIGUSR2, handler)
            with me.group.split(0) as group:
                step = functools.partial(signal.raise_signal, signal.SIGUSR2)
                with pytest.raises(ValueError) as caught:  # noqa: PT011
                    enqueue(group, "mine", step).wait()
                assert is_interrupt(caught.value)
    finally:
        signal.signal(signal.SIGUSR2, previous)


@pytest.mark.one_host
def test_the_exit_delivers_and_raises(jobs):
    body = """
    from unicomm.plugin import enqueue, refuse

    world, message = uc.init(), np.arange(1 << 20)
    idle, busy = world.split(0), world.split(0)
    if world.rank == 0:
        uc.start(uc.send, message, 1, group=busy)
        uc.start(uc.all_reduce, np.ones(1), group=busy)
        uc.start(uc.recv, np.ones(1), 1)
        enqueue(world, "mine", lambda: refuse(world, "mine", "it is bad"))
        try:
            raise SystemExit(2)
        except SystemExit as handled:
            raise SystemExit(handled.code - 2)
    else:
        error = caught(idle.barrier)  # rank 0 is exiting
        time.sleep(1.5)
        found = uc.recv(np.empty_like(message), 0, group=busy)
        total = uc.all_reduce(np.ones(1), group=busy).item()
        report(1, [error, (found == message).all().item(), total])
    """
    first, second = jobs.start_ranks(2, body)
    assert "ValueError: mine: it is bad" in jobs.finish(first, status=1).err
    jobs.finish(second)
    error, arrived, total = jobs.read(1)
    assert (blame(error), arrived, total) == (("PeerLostError", [0]), True, 2)


@pytest.mark.one_host
@pytest.mark.parametrize("ending", ["1 / 0", "import sys; sys.exit(1)"])
def test_an_exit_after_an_exception_does_not_wait(jobs, ending):
    body = f"""
    world = uc.init(timeout=1e6)
    if world.rank == 0:
        uc.start(uc.all_reduce, np.ones(3))
        uc.start(uc.recv, np.ones(3), 1)
        uc.start(uc.send, np.ones(3_000_000), 1)
        {ending}
    while not (error := caught(world.check))["type"]:
        time.sleep(0.01)
    report(1, error)
    """
    first, second = jobs.start_ranks(2, body)
    jobs.finish(first, status=1), jobs.finish(second)
    assert blame(jobs.read(1)) == ("PeerLostError", [0])


@pytest.mark.sizes(2)
def test_a_bad_timeout_leaves_the_work_to_be_waited_for(me):
    work = uc.start(uc.all_reduce, me.tensor(np.ones(2, np.float32)), group=me.group)
    for timeout, kind in (("1", TypeError), (-1, ValueError), (float("nan"), ValueError)):
        with pytest.raises(kind, match="wait: timeout must be"):
            work.wait(timeout)
    me.assert_same(work.wait(), np.full(2, 2, np.float32))
