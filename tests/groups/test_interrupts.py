"""Whatever interrupts a call, and wherever, each rank gets the right value or an error."""

import functools
import gc
import signal
from unittest import mock

import numpy as np
import pytest

import unicomm as uc
from interrupting import Scenario, Tracer, attempt, interrupt_everywhere, unquoted
from jobs import wait_until
from process_groups import initialized
from ranks import Pool, Team
from unicomm.plugin import enqueue

pytestmark = [pytest.mark.cpu_only, pytest.mark.one_host, pytest.mark.sizes(2)]

each_action = pytest.mark.parametrize("action", ["raise", "call"])


def summing(length, value):
    def call(group):
        assert uc.all_reduce(np.full(length, value), group=group).tolist() == [2 * value] * length

    return call


def into_strided_out(group):
    out = np.zeros(8, int)
    uc.all_reduce(np.ones(8, int)[::2], out=out[::2], group=group)
    assert out.tolist() == [2, 0] * 4


def with_a_late_peer(folder, group):
    """Rank 1 comes only after a tick of rank 0's wait, so that the path has one."""
    monitor, ticked = group._owner.monitor, folder / group._owner.key

    def tick(*arguments):
        del monitor.watch
        gone = monitor.watch(*arguments)
        ticked.touch()
        return gone

    if monitor.rank == 0:
        monitor.watch = tick
    else:
        wait_until(lambda: ticked.exists() or monitor.failure())
        ticked.unlink(missing_ok=True)
    summing(4, 1)(group)


def refused(group):
    try:
        uc.all_reduce(np.ones(4), op="mean", group=group)
    except ValueError as error:
        if type(error) is not ValueError:
            raise
    else:
        raise AssertionError("it was accepted")


def sizes_then_data(group):
    arrived = uc.all_to_all(np.arange(3) + 10 * group.rank, send_sizes=[1, 2], group=group)
    assert arrived.tolist() == [[0, 10], [1, 2, 11, 12]][group.rank]


def experts(group):
    x, weights = np.full((2, 3), group.rank + 1.0), np.full((2, 1), 0.5)
    d = uc.moe_dispatch(x, np.array([[0], [1]]), weights, 2, group=group)
    y = uc.moe_combine(d.x * (group.rank + 1), d.handle, weights=d.topk_weights)
    assert (y == x * [[0.5], [1]]).all()


def started(group):
    first = enqueue(group, "first", lambda: uc.all_reduce(np.full(4, 1), group=group))
    second = enqueue(group, "second", lambda: uc.all_reduce(np.full(4, 5), group=group))
    assert first.wait().tolist() == [2] * 4
    summing(4, 7)(group)
    assert second.wait().tolist() == [10] * 4


def started_ops(group):
    first = uc.start(uc.all_reduce, np.full(4, 1), group=group)
    summing(3, 7)(group)
    second = uc.start(uc.all_gather, np.full(1, 5), group=group)
    assert (second.wait().tolist(), first.wait().tolist()) == ([5] * 2, [2] * 4)


def message(sender, length, value):
    def call(group):
        if group.rank == sender:
            uc.send(np.full(length, value), 1 - sender, group=group)
        else:
            assert (uc.recv(np.zeros(length, int), sender, group=group) == value).all()

    return call


def started_message(sender):
    def call(group):
        if group.rank == sender:
            uc.start(uc.send, np.full(4, 1), 1 - sender, group=group).wait()
        else:
            assert (uc.start(uc.recv, np.zeros(4, int), sender, group=group).wait() == 1).all()

    return messages(sender, 0)._replace(call=call)


def collective(call, warm_ups):
    return Scenario(call, summing(5, 3), summing(4, 1000), warm_ups)


def messages(sender, warm_ups):
    calls = (message(sender, *values) for values in ((4, 1), (5, 3), (4, 1000)))
    return Scenario(*calls, warm_ups)


#: By name: the scenario, and a file that its path must pass through.
BY_LINE = {
    "first call": (collective(summing(4, 1), 0), "planner.py"),
    "refused": (collective(refused, 0), "arguments.py"),
    "two calls as one": (collective(sizes_then_data, 2), "all_to_all.py"),
    "experts": (collective(experts, 1), "routes_exchange.py"),
    "started": (collective(started, 1), "queue.py"),
    "started ops": (collective(started_ops, 1), "start.py"),
    "first send": (messages(0, 0), "lanes.py"),
    "first recv": (messages(1, 0), "lanes.py"),
    "first started send": (started_message(0), "worker.py"),
    "first started recv": (started_message(1), "worker.py"),
}
BY_INSTRUCTION = {
    "fast path": collective(summing(4, 1), 3),
    "Python path": collective(into_strided_out, 2),
    "barrier": collective(uc.Group.barrier, 0),
    "send": messages(0, 1),
}


def assert_passed_through(hit, file):
    assert hit is None or file in {point[0] for point in hit}


@pytest.mark.frameworks("numpy")
@each_action
@pytest.mark.parametrize("name", BY_LINE)
def test_at_every_line(me, name, action):
    scenario, file = BY_LINE[name]
    assert_passed_through(interrupt_everywhere(me.group, scenario, action), file)


@pytest.mark.frameworks("numpy")
@each_action
def test_at_every_line_of_a_wait_for_a_late_peer(me, tmp_path, action):
    scenario = collective(functools.partial(with_a_late_peer, tmp_path), 1)
    assert_passed_through(interrupt_everywhere(me.group, scenario, action), "shared_file.py")


@pytest.mark.frameworks("numpy")
@pytest.mark.parametrize("action", ["ctrl-c", "call"])
@pytest.mark.parametrize("name", BY_INSTRUCTION)
def test_at_every_instruction(me, name, action):
    hit = interrupt_everywhere(me.group, BY_INSTRUCTION[name], action, "opcode")
    assert hit is None or len(hit) > 30


@pytest.mark.frameworks("numpy")
@pytest.mark.parametrize("op", [uc.send, uc.recv, uc.all_reduce], ids=lambda op: op.__name__)
def test_a_group_closes_after_a_start_that_never_reached_its_thread(me, op):
    peer = [] if op is uc.all_reduce else [1 - me.rank]
    with me.group.split(0) as group:
        me.group.barrier()
        no_thread = mock.patch("threading.Thread.start", side_effect=KeyboardInterrupt)
        with no_thread, pytest.raises(KeyboardInterrupt):
            uc.start(op, np.ones(4), *peer, group=group)
    with pytest.raises(uc.CommError, match="closed"):
        group.barrier()


@pytest.mark.frameworks("numpy")
@each_action
def test_at_every_line_of_a_split(me, action):
    kept = []  # closing is no part of the call

    def split(group):
        kept.append(group.split(0))
        assert (kept[-1].rank, kept[-1].size) == (group.rank, 2)

    try:
        hit = interrupt_everywhere(me.group, collective(split, 0), action)
    finally:
        for part in kept:
            part.close()
    assert_passed_through(hit, "host_sockets.py")


@pytest.mark.frameworks("torch", "paddle")
@each_action
def test_at_every_line_of_a_forward_and_backward_pass(me, action):
    def step(group):
        x = me.tensor(np.ones(4, np.float32), grad=True)
        y = uc.all_reduce(x, group=group)
        try:
            y.sum().backward()
        except OSError as error:
            raise unquoted(error) from None
        assert y.tolist() == x.grad.tolist() == [2] * 4

    def twin(group):
        uc.all_reduce(me.tensor(np.full(4, 1000, np.float32)), group=group)

    hit = interrupt_everywhere(me.group, Scenario(step, summing(5, 3), twin, 2), action)
    assert_passed_through(hit, "node.py")


@pytest.mark.frameworks("torch")
def test_at_every_line_between_hosts():
    def body(me):
        modules = "unicomm._transport.wire", "unicomm._system"
        for scenario in (collective(summing(4, 1), 2), messages(0, 1)):
            hit = interrupt_everywhere(me.group, scenario, "raise", modules=modules)
            assert_passed_through(hit, "wire.py")

    with Pool(size=2, network="torch") as pool:
        pool.run(body, Team("numpy", 2))


@pytest.mark.frameworks("numpy")
@pytest.mark.fails_group
def test_a_second_interrupt_while_the_first_is_being_reported(me):
    def interrupt(*args):
        raise KeyboardInterrupt

    monitor = me.group._owner.monitor
    if me.rank == 0:
        monitor.watch = monitor.fail = interrupt
        with pytest.raises(KeyboardInterrupt):
            me.group.barrier()
        del monitor.watch, monitor.fail
    me.exact.barrier()
    with pytest.raises(uc.PeerLostError, match="rank 0 was interrupted"):
        me.group.barrier()


@pytest.mark.frameworks("numpy")
def test_a_handler_between_calls_may_make_its_own(me):
    previous = signal.signal(signal.SIGUSR2, lambda *_: sizes_then_data(me.group))
    try:
        signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    summing(4, 1)(me.group)


@pytest.mark.frameworks("numpy")
def test_a_closed_group_leaves_no_callback_for_the_collector_to_run_in_a_later_call(me):
    """Python would drop a handler's exception there."""
    gc.collect()
    with me.group.split(0) as group:
        started(group), experts(group)
    cycle = [group]  # as a traceback or a model would hold it
    cycle.append(cycle)
    del group, cycle
    callbacks = Tracer("line", "")
    callbacks.run(gc.collect)
    assert not callbacks.points


@pytest.mark.frameworks("torch")
def test_a_hook_for_saved_tensors_may_make_calls(me):
    import torch

    def pack(tensor):
        return uc.all_gather(tensor.detach()[None], group=me.group)[me.rank]

    x = torch.ones(1, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = uc.all_gather_matmul(x, torch.ones(4, 3), group=me.group)
    y.sum().backward()
    assert x.grad.tolist() == [[6] * 4]


@pytest.mark.frameworks("torch")
def test_ctrl_c_at_every_line_of_torchs_call_and_wait_then_destroy(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):

        def call(group):
            x = torch.ones(4)
            dist.all_reduce(x, group=group, async_op=True).wait()
            assert x.tolist() == [2] * 4

        def new_group():
            call(group := dist.new_group())
            return group

        modules = (
            "unicomm_torch.c10d",
            "_unicomm_shared.process_group",
            "unicomm._queue",
            "unicomm._system",
        )
        (survey := Tracer("line", modules)).run(call, new_group())
        points, fired = [*survey.points], 0
        previous = signal.signal(signal.SIGUSR2, signal.default_int_handler)
        for index in range(uc.broadcast(np.array(len(points)), group=me.group)):
            group = new_group()
            tracer = Tracer("line", modules, None if me.rank else points[index])
            try:
                attempt(lambda group, tracer=tracer: tracer.run(call, group), group)
                assert not tracer.fired, f"Ctrl-C was lost at {points[index]}"
            except KeyboardInterrupt:
                fired += 1
            dist.destroy_process_group(group)
        signal.signal(signal.SIGUSR2, previous)
        assert me.rank or fired > 50
