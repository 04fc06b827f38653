"""What an asynchronous call of the torch.distributed backend promises."""

import contextlib
import os
import signal
import time
from datetime import timedelta

import pytest

import unicomm as uc
from interrupting import ctrl_c_in
from jobs import wait_until
from process_groups import initialized

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.sizes(2), pytest.mark.cpu_only]


@pytest.mark.parametrize("then", ["barrier", "all_reduce", "destroy_process_group"])
def test_a_refused_call_that_nobody_waits_for_raises_later(me, tmp_path, then):
    with initialized(me, tmp_path) as (torch, dist):
        group, arguments = dist.new_group(), [torch.ones(1)] * (then == "all_reduce")
        dist.all_gather_into_tensor(torch.zeros(3), torch.ones(2), group, async_op=True)
        with pytest.raises(ValueError, match="all_gather: out is"):
            getattr(dist, then)(*arguments, group=group)


def test_a_dropped_receive_of_a_wrong_length_raises_later(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        group = dist.new_group()
        if me.rank == 0:
            dist.send(torch.ones(3), 1, group)
        else:
            wait_until(dist.irecv(torch.ones(2), 0, group).is_completed)
            with pytest.raises(uc.MismatchError, match="sends 12 bytes"):
                dist.destroy_process_group(group)


def test_options_and_splits_are_those_at_the_start(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        x, found, splits = torch.full([2], me.rank + 1), torch.zeros(2), [1, 1]
        if me.rank == 1:
            me.group.barrier()
        works = [dist.all_reduce(torch.ones(1), async_op=True)]  # it holds up the others
        works.append(dist.group.WORLD.allreduce([x], options := dist.AllreduceOptions()))
        works.append(dist.all_to_all_single(found, torch.ones(2), splits, splits, async_op=True))
        options.reduceOp, splits[:] = dist.ReduceOp.MIN, [2, 0]
        if me.rank == 0:
            me.group.barrier()
        assert all(work.wait() for work in works)
        assert (x.tolist(), found.tolist()) == ([3, 3], [1, 1])


@pytest.mark.parametrize("waits_again", [False, True])
def test_an_interrupted_receive_loses_no_message(me, tmp_path, waits_again):
    with initialized(me, tmp_path) as (torch, dist):
        first, second = torch.zeros(2, 1)
        if me.rank == 0:
            work = dist.irecv(first, 1)
            ctrl_c_in(work.wait)
        dist.barrier()
        if me.rank == 1:
            dist.send(torch.tensor([7.0]), 0)
        else:
            work.wait() if waits_again else dist.recv(second, 1)
            assert [first.item(), second.item()] == ([7, 0] if waits_again else [0, 7])


@pytest.mark.parametrize("source", [0, None])
def test_a_standing_receive_outlives_the_timeout(me, tmp_path, source):
    with initialized(me, tmp_path) as (torch, dist):
        group, stop = dist.new_group(), torch.zeros(1)
        if me.rank == 1:
            group._get_backend(stop.device).set_timeout(timedelta(seconds=0.2))
            work = dist.irecv(stop, source, group, tag=7)
            time.sleep(0.6)
            assert not work.is_completed()
        dist.barrier()
        if me.rank == 0:
            dist.send(stop + 1, 1, group, tag=7)
        else:
            wait_until(work.is_completed)
            assert (work.wait(), stop.item()) == (True, 1)


def test_many_messages_wait_for_their_tags(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        tags, found = range(1000), torch.zeros(1000, 1)
        if me.rank == 0:
            for tag in tags:
                dist.send(torch.tensor([float(tag)]), 1, tag=tag)
        else:
            for work in [dist.irecv(found[tag], 0, tag=tag) for tag in reversed(tags)]:
                work.wait()
            assert found.flatten().tolist() == [*tags]


def test_a_message_in_a_forked_child_raises(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        x, peer = torch.ones(1), 1 - me.rank
        dist.recv(x, peer) if me.rank else dist.send(x, peer)
        standing = dist.irecv(x, peer, tag=1)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            with contextlib.suppress(BaseException):
                for call in (dist.send, dist.recv):
                    with pytest.raises(uc.CommError, match="forked"):
                        call(x, peer)
                with pytest.raises(uc.CommError, match="forked"):
                    standing.wait()
                os._exit(0)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        dist.barrier()
        dist.send(torch.zeros(1), peer, tag=1)
        assert (standing.wait(), x.item()) == (True, 0)


def test_a_finished_call_keeps_no_tensor(me, tmp_path):
    from torch.multiprocessing.reductions import StorageWeakRef

    with initialized(me, tmp_path) as (torch, dist):
        x = torch.ones(2)
        storage = StorageWeakRef(x.untyped_storage())
        dist.all_reduce(x, async_op=True).wait()
        del x
        wait_until(storage.expired)


def test_wait_tensor_waits_for_an_eager_call(me, tmp_path):
    from torch.distributed import _functional_collectives as functional

    with initialized(me, tmp_path) as (torch, dist):
        x, y = torch.full([4], me.rank + 1.0), torch.ones(2)
        registered = torch._C._distributed_c10d._get_work_registry_size
        of_earlier_tests = registered()
        time.sleep(0.2 * me.rank)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(x, async_op=True)
            assert torch.ops._c10d_functional.wait_tensor(x).tolist() == [3] * 4
            dist.all_reduce(y, async_op=True).wait()
            assert registered() == of_earlier_tests
