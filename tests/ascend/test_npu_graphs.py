"""Calls captured by `torch.npu.graph`. Each graph is replayed on new values."""

from functools import partial

import numpy as np
import pytest
from stand_in import cann
from stand_in.counting import fused_ops

import unicomm as uc
from process_groups import initialized
from unicomm._conformance import dense
from unicomm._conformance.cases.matmul import products
from unicomm._conformance.moe_layer import random_routing

pytestmark = [pytest.mark.fails_group, pytest.mark.sizes(2), pytest.mark.frameworks("torch")]


def captured(me, step, *examples):
    """A function that replays `step` on this rank's part of other inputs."""
    torch, inputs = me.kit.module, [*map(me.mine, examples)]
    step(*inputs)
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        results = step(*inputs)

    def replay(*values):
        for tensor, parts in zip(inputs, values, strict=True):
            tensor.copy_(me.mine(parts))
        graph.replay()
        me.group.check()
        return results

    return replay


def test_collectives_started_ops_and_messages(me):
    def step(x):
        work = uc.start(uc.all_gather, x, dim=1, group=me.group)
        total = uc.all_reduce(x, op="avg", group=me.group)
        message = uc.recv(x * 0, 0, group=me.group) if me.rank else uc.send(x, 1, group=me.group)
        return work.wait(), total, uc.all_reduce(x, group=me.group), message

    replay = captured(me, step, me.each([2, 3]))
    for _ in range(2):
        gathered, mean, total, message = replay(x := me.each([2, 3]))
        me.assert_same(gathered, np.concatenate(x, 1))
        me.assert_same(mean, dense.reduce(x, "avg"))
        me.assert_same(total, x[0] + x[1])
        if me.rank:
            me.assert_same(message, x[0])
        me.assert_same(uc.all_reduce(me.mine(x), group=me.group), x[0] + x[1])


def test_the_torch_backend(me, tmp_path):
    with initialized(me, tmp_path) as (_, dist):

        def step(x):
            dist.all_reduce(x, async_op=True).wait()
            dist.all_reduce(x)
            return x

        replay = captured(me, step, me.each([5]))
        me.assert_same(replay(x := me.each([5])), 2 * (x[0] + x[1]))


def test_fused_matmuls(me):
    def operands():
        return me.each([2, 256], "bfloat16"), me.each([256, 8], "bfloat16")

    def step(a, b):
        return [op(a, b, group=me.group) for op in (uc.all_gather_matmul, uc.matmul_reduce_scatter)]

    with fused_ops(npu_all_gather_base_mm=2, npu_mm_reduce_scatter_base=2):
        replay = captured(me, step, *operands())
    a, b = operands()
    for found, (_, expected) in zip(replay(a, b), products(me, a, b), strict=True):
        me.assert_close(found, expected, "bfloat16")


@pytest.mark.parametrize(("dtype", "pairs"), [("bfloat16", 2), ("float32", 0)])
def test_moe(me, dtype, pairs):
    def routed():
        return [me.random([n, 32], dtype) for n in (3, 2)], *random_routing(me, (3, 2), 2, 4)

    def step(x, ids, weights):
        d = uc.moe_dispatch(x, ids, weights, 4, max_tokens=3, group=me.group)
        return d, uc.moe_combine(d.x, d.handle, weights=d.topk_weights)

    with fused_ops(npu_moe_distribute_dispatch_v2=pairs, npu_moe_distribute_combine_v2=pairs):
        replay = captured(me, step, *routed())
    for _ in range(2):
        x, ids, weights = routed()
        d, found = replay(x, ids, weights)
        tokens, used = dense.wide(x[me.rank]), ids[me.rank] >= 0
        gates = (weights[me.rank] * used).sum(1, keepdims=True)
        me.assert_close(found, tokens * gates, dtype, scale=np.abs(tokens).max())
        # The handle follows the latest replay.
        me.assert_close(uc.moe_combine(d.x, d.handle), tokens * used.sum(1, keepdims=True), dtype)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_a_rank_whose_device_is_late_is_waited_for(me, is_replayed):
    npu, x = me.kit.module.npu, me.each([3])
    step = partial(uc.all_reduce, me.mine(x), group=me.group)
    step()
    with npu.graph(graph := npu.NPUGraph()):
        total = step()
    me.group.check()
    me.group.stats(reset=True)
    if me.rank == 1:
        me.exact.barrier()  # rank 0 has queued its call
        for _ in range(5):
            cann().StandInDelay(npu.current_stream().npu_stream)
    if is_replayed:
        graph.replay()
    else:
        total = step()
    if me.rank == 0:
        me.exact.barrier()
    me.group.check()
    me.assert_same(total, x[0] + x[1])
    waited = me.group.stats().waited_for
    assert [seconds > 0.3 for seconds in waited] == [False, me.rank == 0]


def test_a_stuck_replay_times_out_and_then_every_result_is_spoilt(me):
    torch, group, (ids, weights) = me.kit.module, me.group, random_routing(me, (2, 2), 2, 4)
    a, b = me.mine(me.each([2, 256], "bfloat16")), me.mine(me.each([256, 8], "bfloat16"))
    routing = me.mine(ids), me.mine(weights)

    def step():
        d = uc.moe_dispatch(a, *routing, 4, max_tokens=2, group=group)
        moved = uc.all_reduce, uc.all_gather, uc.all_to_all, partial(uc.broadcast, src=0)
        results = [op(a, group=group) for op in moved]
        return *results, uc.moe_combine(d.x, d.handle), uc.all_gather_matmul(a, b, group=group)

    step()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        results = step()
    with torch.npu.graph(lonely := torch.npu.NPUGraph()):
        results += (uc.all_reduce(a, group=group),)
    group.check()
    me.exact.barrier()
    if me.rank == 0:
        lonely.replay()
        group._owner.apply_settings(0.2, False)
        with pytest.raises(uc.CommTimeoutError) as caught:
            group.check()
        assert list(caught.value.ranks) == [1]
    me.exact.barrier()
    if me.rank == 1:
        with pytest.raises(uc.CommError):
            group.check()
        lonely.replay()
    graph.replay()
    assert all(np.isnan(dense.wide(me.numpy(result))).all() for result in results)


def test_no_pair_of_moe_ops_crosses_into_a_graph(me):
    torch, (ids, weights) = me.kit.module, random_routing(me, (3, 3), 2, 4)
    x = me.tensor(np.ones((3, 32), "bfloat16")), me.mine(ids), me.mine(weights)

    def dispatch():
        return uc.moe_dispatch(*x, 4, max_tokens=3, group=me.group)

    with fused_ops(npu_moe_distribute_dispatch_v2=1, npu_moe_distribute_combine_v2=1):
        outside = dispatch()
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            results = [uc.moe_combine(d.x, d.handle) for d in (dispatch(), outside)]
        graph.replay()
        graph.replay()
        results.append(uc.moe_combine(outside.x, outside.handle))
    for found in results:
        me.assert_close(found, (ids[me.rank] >= 0).sum(1, keepdims=True).repeat(32, 1), "bfloat16")
