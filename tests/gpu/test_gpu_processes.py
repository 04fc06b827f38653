"""What is particular to CUDA tensors, with ranks as processes, on either backend."""

from unittest import mock

import numpy as np
import pytest

import unicomm as uc
from jobs import on_nccl

pytestmark = [pytest.mark.gpu, pytest.mark.frameworks("torch")]


@pytest.mark.sizes(2)
@pytest.mark.one_host
def test_the_chosen_backend_really_runs(me):
    x = me.tensor(np.ones(8, np.float32))
    me.assert_same(uc.all_reduce(x, group=me.group), np.full(8, 2, np.float32))
    wanted = "nccl" if on_nccl() else "cuda"
    assert uc.explain("all_reduce", x, group=me.group).backends == [wanted]


@pytest.mark.sizes(2)
def test_work_follows_the_current_stream(me):
    import torch

    x = torch.zeros(1000, device="cuda")
    uc.all_reduce(x, group=me.group)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        total = uc.all_reduce(x.add_(me.rank + 1), group=me.group)
        assert total.tolist() == [3] * 1000


@pytest.mark.sizes(2)
def test_two_streams_use_one_group_at_once(me):
    import torch

    parts = [me.each([2**20]) for _ in range(4)]
    tensors, streams = [*map(me.mine, parts)], [torch.cuda.Stream() for _ in range(2)]
    uc.all_reduce(tensors[0], group=me.group)
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[me.rank]):  # each rank holds back another stream
        torch.cuda._sleep(100_000_000)
    for turn, x in enumerate(tensors):
        with torch.cuda.stream(streams[turn % 2]):
            uc.all_reduce(x, out=x, group=me.group)
    torch.cuda.synchronize()
    for x, (first, second) in zip(tensors, parts, strict=True):
        me.assert_same(x, first + second)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("is_started", [False, True])
def test_a_stream_may_be_destroyed_while_its_call_is_queued(me, is_started):
    import torch
    from cuda.bindings import driver

    x = torch.full([1000], me.rank + 1.0, device="cuda")
    with me.group.split(0) as group:

        def all_reduce(**named):
            if is_started:
                return uc.start(uc.all_reduce, x, group=group, **named).wait()
            return uc.all_reduce(x, group=group, **named)

        all_reduce()
        torch.cuda.synchronize()
        for _ in range(2):
            _, stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
                torch.cuda._sleep(100_000_000)
                all_reduce(out=x)
            driver.cuStreamDestroy(stream)
        assert all_reduce().tolist() == [12] * 1000
        group.check()
    x = None  # the allocator now records an event on each stream that it was told of
    torch.cuda.synchronize()


@pytest.mark.sizes(2)
def test_two_graphs_replay_in_turn_with_eager_calls_between(me):
    import torch

    cases = []
    for length in (100, 1_000_000):
        x, graph = torch.zeros(length, device="cuda"), torch.cuda.CUDAGraph()
        uc.all_reduce(x, group=me.group)
        with torch.cuda.graph(graph):
            cases.append((x, graph, uc.all_reduce(x, group=me.group)))
    for x, graph, total in cases * 3:
        parts = me.each([len(x)])
        x.copy_(me.mine(parts))
        graph.replay()
        me.assert_same(total, parts[0] + parts[1])
        me.assert_same(uc.all_reduce(x, group=me.group), parts[0] + parts[1])


@pytest.mark.sizes(2)
def test_more_tokens_to_one_expert_than_an_arena_holds(me):
    parts = me.each([3200, 4096])
    ids, weights = (me.tensor(np.ones((3200, 1), dtype)) for dtype in ("int32", "float32"))
    d = uc.moe_dispatch(me.mine(parts), ids, weights, 2, group=me.group)
    me.assert_same(d.x, np.concatenate(parts)[: 6400 * me.rank])
    me.assert_same(uc.moe_combine(d.x, d.handle), parts[me.rank])


@pytest.mark.sizes(3)
def test_shared_tensors_between_processes(me):
    inputs = me.each((1_500_000,))
    x = me.mine(inputs)
    shared = uc.shared_like(x, group=me.exact).copy_(x)
    uc.all_reduce(shared, out=shared, group=me.exact)
    me.assert_same(shared, inputs[0] + inputs[1] + inputs[2])


@pytest.mark.sizes(2)
def test_moe_with_max_tokens_replays_in_a_graph(me):
    import torch

    x, weights = torch.zeros(6, 40, device="cuda"), torch.full((6, 2), 0.5, device="cuda")
    ids = torch.zeros(6, 2, dtype=torch.int64, device="cuda")

    def layer():
        d = uc.moe_dispatch(x, ids, weights, 4, max_tokens=8, group=me.group)
        y = d.x * (d.topk_ids + 2 * me.rank + 1)
        return uc.moe_combine(y, d.handle, weights=d.topk_weights)

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer()
    for _ in range(5):
        x.normal_()
        ids.random_(-1, 4)
        graph.replay()
        torch.testing.assert_close(result, x * (0.5 * (ids + 1)).sum(1, keepdim=True))


@pytest.mark.sizes(2)
@pytest.mark.fails_group
def test_a_stray_id_under_max_tokens_fails_the_group(me):
    x = me.tensor(np.ones((1, 1), np.float32))
    ids = me.tensor(np.array([[7 * me.rank]]))

    def dispatch():
        uc.moe_dispatch(x, ids, x, 2, max_tokens=1, group=me.group)
        me.group.check()
        me.group.barrier()

    with pytest.raises(uc.CommError, match="rank 1's topk_ids held 7"):
        dispatch()


@pytest.mark.sizes(2)
def test_every_op_with_fixed_shapes_replays_in_a_graph(me):
    import torch

    group, peer = me.group, 1 - me.rank
    x, stats = torch.zeros(4, 2, 64, device="cuda"), torch.ones(4, 2, 2, device="cuda")
    ids = torch.tensor([[0, 3], [2, -1]], device="cuda")

    def pass_on():
        got = torch.empty_like(x)
        for sender in range(2):
            uc.send(x, peer, group=group) if sender == me.rank else uc.recv(got, peer, group=group)
        return got

    def moe(layout):
        d = uc.moe_dispatch(x[0], ids, stats[0], 4, layout, "mxfp8", 3, group=group)
        return uc.moe_combine(uc.mxfp8_dequantize(d.x), d.handle)

    def ops():
        weight = x[0].T
        return [
            uc.all_reduce(x, quant="mxfp8", group=group),
            uc.all_gather(x, dim=-1, group=group),
            uc.reduce_scatter(x, sizes=[1, 3], group=group),
            uc.all_to_all(x, split_dim=1, concat_dim=2, group=group),
            uc.broadcast(x, src=1, group=group),
            uc.all_gather_matmul(x, weight, group=group),
            uc.matmul_reduce_scatter(x, weight, group=group),
            *uc.all_reduce_rmsnorm(x, x, x[0, 0], group=group),
            uc.swap_batch_vocab(x[0], group=group),
            *uc.helix_all_to_all(x, stats, group=group),
            uc.helix_merge(x, stats, group=group),
            moe("expert"),
            moe("rank"),
            pass_on(),
        ]

    ops()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = ops()
    for _ in range(2):
        x.normal_().add_(me.rank)
        graph.replay()
        torch.cuda.synchronize()
        torch.testing.assert_close(replayed, ops(), rtol=0, atol=0)


@pytest.mark.not_on_nccl
@pytest.mark.sizes(3)
@pytest.mark.one_host
def test_calls_go_to_nccl_on_a_described_topology(me):
    from _unicomm_shared.gpu.driver import gpu
    from unicomm_cuda import _connect, _topology

    peers, _ = me.group._owner.planner.peers, me.tensor(np.ones(1))  # which starts CUDA
    # The real NVML knows this GPU, whatever it says of a link from it to itself.
    assert "cannot tell" not in str(_topology._missing_link(peers, [gpu(0).uuid] * me.size))
    for missing_link, expected in ((None, ["cuda", "nccl"]), ("there is none", ["nccl", "nccl"])):
        described = _topology.Topology(True, missing_link)
        with (
            mock.patch.object(_connect, "agree_on_topology", return_value=described),
            me.group.split(0) as group,
        ):
            for length, backend in zip((8, 3 << 20), expected, strict=True):
                x = me.tensor(np.ones(length, np.float32))
                me.assert_same(uc.all_reduce(x, group=group), np.full(length, 3, np.float32))
                assert uc.explain("all_reduce", x, group=group).backends == [backend]
