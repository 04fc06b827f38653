"""paddle.distributed's own functions, after `install`."""

import functools
import time
import warnings
from datetime import timedelta

import numpy as np
import pytest

import unicomm as uc
from jobs import come_late
from paddle_world import close, start

pytestmark = [pytest.mark.frameworks("paddle"), pytest.mark.sizes(4), pytest.mark.cpu_only]

FORMS = ("plain", "async", "stream", "stream async", "calc stream")
LARGE = 3 << 20  # elements; more than a mailbox holds


def values(rank, *shape):
    return np.random.default_rng(rank).integers(1, 5, shape).astype(np.float32)


def caller(dist, form, group):
    def call(name, *args, **kwargs):
        if form == "calc stream":
            kwargs["use_calc_stream"] = True
        function = getattr(dist.stream if "stream" in form else dist, name)
        task = function(*args, group=group, sync_op="async" not in form, **kwargs)
        if "async" in form:
            assert task.wait()
        assert task.is_completed()

    return call


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ranks", [None, (0, 2, 3)], ids=["world", "part"])
def test_collectives(me, form, ranks):
    paddle, dist = start(me)
    group, ranks = ranks and dist.new_group(list(ranks)), ranks or range(4)
    if me.rank not in ranks:
        return
    assert dist.get_backend(group) == "UNICOMM"
    call, size, mine, root = caller(dist, form, group), len(ranks), ranks.index(me.rank), ranks[1]
    every = np.stack([values(rank, size, 2, 3) for rank in ranks])
    fresh, Op = functools.partial(paddle.to_tensor, every[mine]), dist.ReduceOp
    is_root = me.rank == root

    kinds = {Op.SUM: np.sum, Op.AVG: np.mean, Op.MAX: np.max, Op.MIN: np.min, Op.PROD: np.prod}
    for op, reduce in kinds.items():
        call("all_reduce", x := fresh(), op=op)
        close(x, reduce(every, 0))
        call("reduce", x := fresh(), dst=root, op=op)
        close(x, reduce(every, 0) if is_root else every[mine])
        call("reduce_scatter", out := paddle.empty([2, 3]), fresh().unbind(), op=op)
        close(out, reduce(every, 0)[mine])

    call("broadcast", x := fresh(), src=root)
    close(x, every[1])
    call("all_gather", parts := [], fresh())
    close(paddle.stack(parts), every)
    call("gather", fresh(), parts := [] if is_root else None, dst=root)
    assert not is_root or np.array_equal(paddle.stack(parts), every)
    call("scatter", out := paddle.empty([2, 3]), fresh().unbind() if is_root else None, src=root)
    close(out, every[1, mine])
    call("alltoall", parts := [], fresh().unbind())
    close(paddle.stack(parts), every[:, mine])
    call("alltoall_single", out := paddle.empty([size, 2, 3]), fresh())
    close(out, every[:, mine])
    # Each rank sends rank r that many rows.
    x, out = paddle.full([sum(range(size)), 2], float(mine)), paddle.empty([mine * size, 2])
    call("alltoall_single", out, x, in_split_sizes=[*range(size)], out_split_sizes=[mine] * size)
    close(out[:, 0], np.repeat(range(size), mine))

    if "stream" in form:  # these also take one tensor for a list
        call("all_gather", out := paddle.empty([size * size, 2, 3]), fresh())
        close(out, np.concatenate(every))
        call("reduce_scatter", out := paddle.empty([1, 2, 3]), fresh())
        close(out[0], every.sum(0)[mine])
        call("scatter", out := paddle.empty([2, 3]), fresh() if is_root else None, src=root)
        close(out, every[1, mine])
        call("alltoall", out := paddle.empty([size, 2, 3]), fresh())
        close(out, every[:, mine])

    if mine == 0:
        call("send", fresh(), dst=root)
    elif is_root:
        call("recv", out := paddle.empty([size, 2, 3]), src=ranks[0])
        close(out, every[0])
    dist.barrier(group)
    if group:
        dist.destroy_process_group(group)
        with pytest.raises(uc.CommError, match="destroyed"):
            dist.all_reduce(fresh(), group=group)


def test_dtypes_and_layouts(me):
    paddle, dist = start(me)
    for dtype in ("float16", "bfloat16", "float64", "int8", "int32", "int64", "complex64"):
        dist.all_reduce(x := paddle.to_tensor([me.rank, 7.0]).astype(dtype))
        close(x.astype("float32"), [6, 28])
    for dtype in ("bool", "int16", "float8_e4m3fn"):
        dist.broadcast(x := paddle.to_tensor([me.rank, 0.0]).astype(dtype), src=1)
        close(x.astype("float32"), [1, 0])
    dist.all_reduce(x := paddle.to_tensor(float(me.rank)))
    close(x, 6)
    dist.broadcast(x := paddle.full([] if me.rank == 2 else [1], me.rank), src=2)
    assert x.item() == 2
    dist.all_reduce(paddle.empty([0, 3]))
    dist.all_gather(parts := [], paddle.empty([0, 3]))
    assert [part.shape for part in parts] == [[0, 3]] * 4

    every = np.stack([values(rank, 4, 6) for rank in range(4)])
    for index in (np.s_[1:3], np.s_[:, 2], np.s_[:, 1:4]):
        base, want = paddle.to_tensor(every[me.rank]), every[me.rank].copy()
        dist.all_reduce(base[index], sync_op=False).wait()
        want[index] = every.sum(0)[index]
        close(base, want)


def test_a_result_may_lie_inside_its_input_and_the_reverse(me):
    """As in Fleet's sharded buffers, and between the stages of a pipeline."""
    paddle, dist = start(me)
    group, every = dist.get_group().process_group, np.stack([values(r, 4, 5) for r in range(4)])
    x = paddle.to_tensor(every[me.rank])
    dist.stream.reduce_scatter(x[me.rank], x, sync_op=False).wait()
    close(x[me.rank], every.sum(0)[me.rank])
    group.all_gather(x[me.rank], x).wait()
    close(x, every.sum(0))
    x = paddle.to_tensor(every[me.rank])
    group.all_gather_partial_on_calc_stream(x, x, 4, me.rank)
    close(x, every[range(4), range(4)])
    x = paddle.zeros([4, 5])
    sent = group.send_partial(paddle.to_tensor(every[me.rank]), me.rank ^ 1, 2, 1)
    group.recv_partial_on_calc_stream(x, me.rank ^ 1, 2, 1)
    sent.wait()
    close(x, every[me.rank ^ 1] * [[0], [0], [1], [1]])


def test_objects(me):
    _, dist = start(me)
    dist.all_gather_object(found := [], {"rank": "x" * me.rank})
    assert found == [{"rank": "x" * rank} for rank in range(4)]
    dist.broadcast_object_list(found := [me.rank, [me.rank]], src=3)
    assert found == [3, [3]]
    dist.scatter_object_list(found := [], ["a", "bb", 3, None] if me.rank == 1 else None, src=1)
    assert found == [["a", "bb", 3, None][me.rank]]


def test_a_write_is_hidden_from_autograd(me):
    paddle, dist = start(me)
    weight, x = paddle.ones([3], requires_grad=True), paddle.ones([3], requires_grad=True)
    loss = (weight * x).sum()
    dist.broadcast(weight, src=0)
    loss.backward()
    close(x.grad, [1, 1, 1])


def test_large_messages_cross(me):
    paddle, dist = start(me)
    after, before = (me.rank + 1) % 4, (me.rank - 1) % 4
    x, out = paddle.full([LARGE], float(me.rank)), paddle.empty([2, LARGE])
    ops = [dist.P2POp(dist.isend, x, peer) for peer in (after, before)]
    ops += [dist.P2POp(dist.irecv, out[0], before), dist.P2POp(dist.irecv, out[1], after)]
    tasks = dist.batch_isend_irecv(ops)
    x._clear_to_zero_allocation()  # as Fleet's pipeline does with what it has sent
    assert [task.wait() for task in tasks] == [True] * 4
    assert (out == paddle.to_tensor([[before], [after]], "float32")).all()


def test_a_started_call_does_not_wait_for_its_peers(me):
    paddle, dist = start(me)
    x = paddle.ones([3])
    if me.rank == 0:
        task = dist.all_reduce(x, sync_op=False)
        assert not task.is_completed()
        with pytest.raises(uc.CommTimeoutError):
            task.wait(timedelta(milliseconds=10))
    me.group.barrier()
    if me.rank:
        dist.all_reduce(x, sync_op=False)
    dist.wait(x, use_calc_stream=False)
    close(x, [4, 4, 4])


def test_a_task_on_cpu_has_finished_once_it_is_dropped_or_its_tensor_waited_for(me):
    paddle, dist = start(me)
    x, y, message = (paddle.to_tensor([me.rank + 1.0]) for _ in range(3))
    time.sleep(0.1 * me.rank)
    dist.all_reduce(x, sync_op=False)
    close(x, [10])
    time.sleep(0.1 * me.rank)
    task = dist.all_reduce(y, sync_op=False)
    dist.wait(y)
    assert (task.is_completed(), y.item()) == (True, 10)
    assert dist.get_group(0).process_group.barrier().is_completed()
    if me.rank == 0:
        time.sleep(0.1)
        dist.isend(message, 1)
        message.zero_()
    elif me.rank == 1:
        dist.irecv(message, 0)
        close(message, [1])


def test_unicomm_ops_take_its_groups(me):
    paddle, dist = start(me)
    pairs = [dist.new_group(ranks) for ranks in ([0, 3], [1, 2])]
    x = uc.all_gather(paddle.to_tensor([me.rank]), group=pairs[me.rank in (1, 2)])
    assert x.tolist() == sorted([me.rank, 3 - me.rank])
    with warnings.catch_warnings(record=True):  # Paddle's, for a rank outside the group
        dist.all_reduce(x := paddle.ones([1]), group=pairs[0])
    assert x.item() == (2 if me.rank in (0, 3) else 1)
    dist.destroy_process_group(mine := pairs[me.rank in (1, 2)])
    with pytest.raises(uc.CommError, match="has been destroyed"):
        mine.process_group.all_reduce_on_calc_stream(x)


def test_bad_calls_are_named(me):
    paddle, dist = start(me)
    group, x = dist.new_group([0, 1, 2, 3]), paddle.ones([6])
    with pytest.raises(ValueError, match="6 rows do not split into 4 equal parts"):
        dist.alltoall_single(paddle.empty([6]), x, group=group)
    with pytest.raises(ValueError, match=r"mix paddle\.float32 and paddle\.int32"):
        dist.all_gather([paddle.empty([6], "int32")] * 4, x, group=group)
    with pytest.raises(TypeError, match="expected a tensor, not ndarray"):
        dist.all_reduce(np.ones(3), group=group)
    with pytest.raises(uc.MismatchError) as caught:
        dist.all_reduce(paddle.ones([6 + (me.rank == 2)]), group=group)
    assert "float32[7]" in str(caught.value)
    dist.all_reduce(x)  # other groups live on
    close(x, [4] * 6)


def test_the_adopted_group_has_the_statistics_of_paddles_calls(me):
    paddle, dist = start(me)
    adopted = uc.adopt(group := dist.new_group([*range(me.size)]))
    adopted.stats(reset=True)
    if me.rank == 2:
        come_late(group.process_group._communicator.on_cpu.group, 0.6)
    dist.all_reduce(paddle.ones([5]), group=group)
    stats = adopted.stats()
    assert stats.bytes == {"all_reduce": 20}
    assert me.rank == 2 or np.argmax(stats.waited_for) == 2
