"""Paddle's streams and events, on a device whose streams run beside the host and each other.

Started calls get a side stream only on a GPU, where Paddle cannot run here. These ranks give the
NPU one too.
"""

import numpy as np
import pytest
from stand_in import cann
from stand_in.counting import hccl_calls

import paddle_world
import unicomm as uc
from paddle_world import close
from ranks import Pool

pytestmark = [pytest.mark.frameworks("paddle"), pytest.mark.sizes(2)]


@pytest.fixture(scope="module")
def pool(machine):
    launched = {"PADDLE_DISTRI_BACKEND": "xccl", "FLAGS_selected_npus": "0"}
    with Pool("npu", 2, machine() | paddle_world.variables() | launched) as pool:
        yield pool


def start(me):
    from unicomm_paddle import _framework, _overlap

    def streams(self, device):
        return _overlap.PaddleStreams(_framework._place(device))

    _framework.Paddle.streams = streams
    paddle, dist = paddle_world.start(me)
    for reduce in (dist.all_reduce, lambda x: uc.all_reduce(x, group=me.group)):
        reduce(paddle.ones([1]))  # the first call of an op makes links, which waits for the peer
    uc.all_gather(paddle.ones([1]), group=me.group)
    dist.all_gather([], paddle.ones([1]))
    return paddle, dist


def delay(paddle):
    cann().StandInDelay(paddle.device.current_stream().stream_base.raw_stream)


def late(paddle, values):
    """A tensor that holds zeros until the current stream gets to filling it."""
    x, source = paddle.to_tensor(np.zeros_like(values)), paddle.to_tensor(values)
    delay(paddle)
    x.copy_(source, False)
    return x, source


def test_the_streams_are_asynchronous(me):
    paddle, _ = start(me)
    x, other = paddle.ones([4]), paddle.device.Stream()
    if me.rank == 1:
        me.exact.barrier()
    uc.all_reduce(x, out=x, group=me.group)
    if me.rank == 0:  # its stream waits for the peer, but neither the host nor another stream does
        end = paddle.device.current_stream().record_event()
        assert not end.query()
        with paddle.device.stream_guard(other):
            close(x.cpu(), np.ones(4))
        me.exact.barrier()
    close(x, np.full(4, 2))


@pytest.mark.parametrize("is_checked_first", [False, True])
def test_a_stream_that_paddle_has_destroyed_does_no_harm(me, is_checked_first):
    paddle, _ = start(me)
    x, other = paddle.ones([4]), paddle.device.Stream()
    with paddle.device.stream_guard(other):
        uc.all_reduce(x, out=x, group=me.group)
    del other
    if is_checked_first:
        me.group.check()
    close(uc.all_reduce(x, group=me.group), np.full(4, 4))


def test_an_op_may_be_started_from_a_stream_that_is_then_destroyed(me):
    paddle, _ = start(me)
    x, other = paddle.ones([4]), paddle.device.Stream()
    with paddle.device.stream_guard(other):
        uc.start(uc.all_reduce, x, out=x, group=me.group).wait()
    del other
    close(uc.start(uc.all_reduce, x, group=me.group).wait(), np.full(4, 4))


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_call_and_a_check_follow_the_work_on_another_stream(me, is_checked):
    paddle, _ = start(me)
    x, other = paddle.ones([4]), paddle.device.Stream()
    with paddle.device.stream_guard(other):
        delay(paddle)
        uc.all_reduce(x, out=x, group=me.group)
    if is_checked:
        me.group.check()
        close(x, np.full(4, 2))
    else:
        close(uc.all_reduce(x, group=me.group), np.full(4, 4))


def test_a_started_op_follows_its_inputs_and_precedes_its_readers(me):
    paddle, _ = start(me)
    xs = me.each([64])
    x, _source = late(paddle, xs[me.rank])
    with hccl_calls("AllReduce"):
        work = uc.start(uc.all_reduce, x, group=me.group)
    close(work.wait(), sum(xs))
    assert work.done()


def test_compute_goes_on_while_a_started_op_waits_for_its_peer(me):
    paddle, dist = start(me)
    xs = me.each([64])
    if me.rank == 1:
        me.exact.barrier()
    # The inputs are freed at once, and the compute asks for memory of their size.
    work = uc.start(uc.all_gather, me.mine(xs), group=me.group)
    task = dist.all_gather(parts := [], me.mine(xs), sync_op=False)
    if me.rank == 0:
        junk = [paddle.full([64], 7.0) for _ in range(4)]
        close(junk[0] * junk[3], np.full(64, 49))
        assert not work.done()
        assert not task.is_completed()
        me.exact.barrier()
    close(work.wait(), np.concatenate(xs))
    task.wait()
    close(paddle.stack(parts), xs)


def test_gradients_cross_the_streams(me):
    paddle, _ = start(me)
    xs, weights = me.each([2, 3]), me.each([4, 3])
    x = me.mine(xs, grad=True)
    delay(paddle)
    (uc.start(uc.all_gather, x, group=me.group).wait() * me.mine(weights)).sum().backward()
    close(x.grad, np.split(sum(weights), 2)[me.rank])


def test_both_ranks_send_first(me):
    paddle, dist = start(me)
    peer, main = 1 - me.rank, paddle.device.current_stream().stream_base.raw_stream
    for _ in range(2):  # other threads queue the first messages
        xs, out = me.each([64]), paddle.zeros([64])
        x, _source = late(paddle, xs[me.rank])
        tasks = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, out, peer)]
        )
        del x
        assert paddle.device.current_stream().stream_base.raw_stream == main
        junk = paddle.full([64], 7.0)
        for task in tasks:
            task.wait()
        close(out + junk, xs[peer] + 7)
    with pytest.raises(ValueError, match="contiguous"):
        dist.recv(paddle.zeros([4, 4])[:, 0], peer)


def test_a_message_does_not_hold_up_the_host(me):
    paddle, dist = start(me)
    x, out = paddle.ones([4]), paddle.zeros([4])
    for is_first in (True, False):
        if me.rank == 1:
            me.exact.barrier()
            dist.all_reduce(x)
            dist.recv(out, 0)
            close(out, np.full(4, 2 if is_first else 4))
        else:
            dist.all_reduce(x)  # the stream now waits for the peer, which waits for this host
            task = dist.isend(x, 1)
            assert not task.is_completed()
            me.exact.barrier()
            task.wait()


def test_rooted_collectives(me):
    paddle, dist = start(me)
    xs = me.each([2, 5])
    x, _source = late(paddle, xs[me.rank])
    tasks = [
        dist.gather(x, parts := [] if me.rank else None, dst=1, sync_op=False),
        dist.reduce(total := me.mine(xs), dst=0, op=dist.ReduceOp.AVG, sync_op=False),
    ]
    dist.barrier()
    assert all(task.is_completed() for task in tasks)
    close(paddle.stack(parts) if me.rank else total, xs if me.rank else sum(xs) / 2)


@pytest.mark.parametrize("level", [None, "os", "os_g", "p_g_os"])
def test_data_parallel_and_group_sharding(me, level):
    paddle, dist = start(me)
    nn, xs = paddle.nn, me.each([3, 4])
    dense, model = (nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(2))
    model.set_state_dict(dense.state_dict())

    # Sharded parameters and gradients are views of buffers. A borrowed CPU kernel would move them.
    def scale_(x, scale):
        return x.detach().copy_(x.detach() * scale, False)

    def add_(x, y):
        return x.detach().copy_(x.detach() + y, False)

    class InPlace(paddle.optimizer.SGD):
        def _append_optimize_op(self, block, pair):
            add_(pair[0], -0.1 * pair[1])

    paddle.Tensor.scale_, paddle.Tensor.add_ = scale_, add_
    paddle.Tensor.zero_ = lambda x: scale_(x, 0.0)
    plain, optimizer = (InPlace(parameters=each.parameters()) for each in (dense, model))
    if level:
        model, optimizer, _ = dist.sharding.group_sharded_parallel(
            model, optimizer, level, segment_size=1
        )
    else:
        model = paddle.DataParallel(model, comm_buffer_size=1e-5, last_comm_buffer_size=1e-5)
    for _ in range(3):
        want, got = dense(me.tensor(np.stack(xs))), model(me.mine(xs))
        close(got, want[me.rank])
        for y, each in ((want, plain), (got, optimizer)):
            delay(paddle)
            y.square().mean().backward()
            each.step()
            each.clear_grad()
