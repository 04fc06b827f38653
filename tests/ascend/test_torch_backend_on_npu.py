"""`init_process_group("unicomm")` with NPU tensors, under the functions that torch_npu replaces."""

import time
from unittest import mock

import pytest
from stand_in.counting import hccl_calls, variables

import unicomm as uc
from process_groups import each, initialized, same

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.sizes(2)]


def late_ones(torch):
    """It holds zeros until the current stream gets to it."""
    return torch.zeros(4, device="npu").cosh_()


def test_calls_follow_a_side_stream_and_it_follows_them(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist), torch.npu.stream(torch.npu.Stream()):
        for async_op in (True, True, False):  # the first also connects, which takes its time
            with hccl_calls("AllReduce"):
                work = dist.all_reduce(x := late_ones(torch), async_op=async_op)
            if async_op:
                work.wait()
            assert x.tolist() == [2] * 4
        future = dist.all_reduce(late_ones(torch), async_op=True).get_future()
        assert future.then(lambda done: done.value()[0] * 3).wait().tolist() == [6] * 4


def test_an_asynchronous_call_holds_up_neither_the_host_nor_its_stream(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        x, y = torch.ones(2, 4, device="npu")
        dist.all_reduce(x)
        if me.rank == 1:
            me.exact.barrier()
        work = dist.all_reduce(x, async_op=True)
        if me.rank == 0:
            assert (y + y).tolist() == [2] * 4
            assert not work.is_completed()
            me.exact.barrier()
        work.wait()
        assert x.tolist() == [4] * 4


def test_messages_go_through_hccl(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist), torch.npu.stream(torch.npu.Stream()):
        peer, out = 1 - me.rank, torch.zeros(4, device="npu")
        for _ in range(2):  # other threads queue the first messages
            x = torch.full([4], float(me.rank), device="npu").cosh_()
            ops = dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, out.zero_(), peer)
            with hccl_calls("Send", "Recv"):
                for work in dist.batch_isend_irecv([*ops]):
                    work.wait()
            torch.testing.assert_close(out.cpu(), torch.full([4], float(peer)).cosh())
        with hccl_calls("Recv" if me.rank else "Send"):
            dist.recv(out, 0) if me.rank else dist.send(late_ones(torch), 1)
        assert me.rank == 0 or out.tolist() == [1] * 4


def test_a_receive_may_stand_open_also_before_it_has_connected(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        x, communicator = (
            torch.full([4], float(me.rank), device="npu"),
            dist.group.WORLD._communicator,
        )
        for _ in range(2):
            if me.rank == 0:
                communicator.set_timeout(0.3)
                work = dist.irecv(x.zero_(), 1)
                time.sleep(0.9)
                communicator.set_timeout(60)
            me.exact.barrier()
            dist.send(x, 0) if me.rank else work.wait()
            assert x.tolist() == [1] * 4


@pytest.mark.sizes(4)
def test_a_ring_connects_one_direction_at_a_time_beside_collectives(me, tmp_path):
    """The stand-in refuses a call while another thread is in one."""
    with initialized(me, tmp_path) as (torch, dist):
        x, neighbours = torch.full([4], float(me.rank), device="npu"), (me.rank + 1, me.rank - 1)
        arrived, total = torch.zeros(2, 4, device="npu"), torch.ones(4, device="npu")
        works = [dist.isend(x, peer % 4) for peer in neighbours]
        works += [dist.irecv(out, peer % 4) for out, peer in zip(arrived, neighbours, strict=True)]
        for _ in range(3):
            dist.all_reduce(total)
        assert all(work.wait() for work in works)
        assert arrived.cpu()[:, 0].tolist() == [peer % 4 for peer in neighbours]
        assert total.tolist() == [64] * 4


def test_a_batch_goes_in_one_order_on_all_ranks_and_a_wait_releases_it(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        peer, group = 1 - me.rank, dist.group.WORLD
        x, out = torch.full([4], me.rank + 1.0, device="npu"), torch.zeros(4, device="npu")
        for work in (dist.isend(x, peer), dist.irecv(out, peer)):  # they connect
            work.wait()
        # torch's own function, which torch_npu replaces, does this.
        ops = [dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, out.zero_(), peer)]
        dist.distributed_c10d._check_p2p_op_list(ops)
        calls = mock.Mock(**{"send.side_effect": uc.send, "recv.side_effect": uc.recv})
        with mock.patch.multiple(uc, send=calls.send, recv=calls.recv):
            works = [dist.isend(x, peer)]
            assert not calls.method_calls
            works.append(dist.irecv(out, peer))
        order = [name for name, *_ in calls.method_calls]
        assert order == (["recv", "send"] if me.rank else ["send", "recv"])
        assert all(work.wait() for work in works)
        assert out.tolist() == [peer + 1] * 4

        # A batch that Ctrl-C has cut short holds back no other message.
        dist.distributed_c10d._check_p2p_op_list(ops)
        other = x + 2
        work = dist.irecv(other, peer) if me.rank else dist.isend(other, peer)
        assert me.rank == 0 or (work.wait() and other.tolist() == [3] * 4)
        dist.barrier()

        group._start_coalescing(x.device)
        (dist.irecv(out, peer) if me.rank else dist.isend(x + 5, peer)).wait()
        assert me.rank == 0 or out.tolist() == [6] * 4
        group._end_coalescing(x.device).wait()


@pytest.mark.parametrize("check", ["0", "1"])
def test_a_batch_meets_plain_calls_in_its_own_order(me, tmp_path, check):
    with variables(UNICOMM_CHECK=check), initialized(me, tmp_path) as (torch, dist):
        x, out = torch.full([4], me.rank + 1.0, device="npu"), torch.zeros(4, device="npu")
        for _ in range(2):  # the first messages connect
            out.zero_()
            if me.rank == 0:
                ops = [dist.P2POp(dist.irecv, out, 1), dist.P2POp(dist.isend, x, 1)]
                assert all(work.wait() for work in dist.batch_isend_irecv(ops))
            else:
                dist.send(x, 0)
                dist.recv(out, 0)
            assert out.tolist() == [2 - me.rank] * 4


@pytest.mark.filterwarnings("ignore:HCCL doesn't support gather")
def test_the_collectives(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        xs = each(me, [2, 3])
        x, everyone, total = xs[me.rank], torch.cat(xs), xs[0] + xs[1]
        dist.all_gather_into_tensor(out := torch.empty_like(everyone), x, async_op=True).wait()
        same(out.cpu(), everyone.cpu())
        dist.reduce_scatter_tensor(out := torch.empty_like(x[:1]), x, op=dist.ReduceOp.AVG)
        same(out.cpu(), total[me.rank, None].cpu() / 2)
        dist.all_to_all_single(out := torch.empty_like(x), x)
        same(out.cpu(), everyone[me.rank :: 2].cpu())
        dist.broadcast(out := x.clone(), 1)
        same(out.cpu(), xs[1].cpu())
        dist.gather(x, parts := [torch.empty_like(x) for _ in xs] if me.rank else None, dst=1)
        assert me.rank == 0 or torch.cat(parts).tolist() == everyone.tolist()
        dist.gather_object(me.rank, objects := [None] * 2 if me.rank else None, dst=1)
        assert me.rank == 0 or objects == [0, 1]


def test_distributed_data_parallel(me, tmp_path):
    with initialized(me, tmp_path) as (torch, _):
        xs, layer = each(me, [2, 3]), torch.nn.Linear(3, 1, bias=False).npu()
        model = torch.nn.parallel.DistributedDataParallel(layer)
        for _ in range(2):
            model.zero_grad()
            model(xs[me.rank]).sum().backward()
            same(layer.weight.grad.cpu(), torch.cat(xs).cpu().sum(0, keepdim=True) / 2)
