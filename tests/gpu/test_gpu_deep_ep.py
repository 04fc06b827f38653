"""`deep_ep` with real streams. tests/frameworks has its results in every mode."""

import time

import numpy as np
import pytest

import unicomm as uc
from deep_ep_checks import MOST, Batch, layout_keywords, module_for
from moe_layer import routing_without_repeats

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.one_host,
    pytest.mark.frameworks("torch"),
    pytest.mark.sizes(2),
]

LONG_CYCLES = 3_000_000_000


def test_a_call_does_not_wait_for_what_follows_its_previous_event(me):
    torch, buffer, batch = me.kit.module, module_for(me).Buffer(me.group), Batch(me)
    x, ids = me.mine(batch.x), me.mine(batch.ids)
    layout = layout_keywords(buffer, ids, batch.experts)
    rows, *_, handle, _ = buffer.dispatch(x, topk_idx=ids, **layout)
    torch.cuda._sleep(1)  # loading a kernel would wait for the device
    buffer.combine(rows, handle, async_finish=True)[2].current_stream_wait()
    before = buffer.capture()
    torch.cuda._sleep(LONG_CYCLES)
    total, _, done = buffer.combine(rows, handle, previous_event=before, async_finish=True)
    buffer.get_comm_stream().synchronize()
    assert not torch.cuda.current_stream().query()
    done.current_stream_wait()
    me.assert_close(total, batch.own(batch.visits[me.rank].sum(1)), "bfloat16")


def test_a_graph_replays_hooks_events_and_the_handles_tensors(me):
    torch, deep_ep = me.kit.module, module_for(me)
    buffer = deep_ep.Buffer(me.group)
    elastic = deep_ep.ElasticBuffer(me.group, num_max_tokens_per_rank=MOST)
    batch = Batch(me, routing=routing_without_repeats)
    x, ids, weights = map(me.mine, (batch.x, batch.ids, batch.weights))

    def step():
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, MOST, batch.experts, use_fp8=False, return_recv_hook=True
        )
        hook()
        total, event, _ = buffer.low_latency_combine(rows, ids, weights, handle, async_finish=True)
        event.current_stream_wait()
        handle = elastic.dispatch(x, ids, num_experts=batch.experts, do_cpu_sync=False)[3]
        return total, handle.psum_num_recv_tokens_per_scaleup_rank, handle

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total, sources, handle = step()
    for _ in range(2):
        batch = Batch(me, routing=routing_without_repeats)
        for tensor, parts in ((x, batch.x), (ids, batch.ids), (weights, batch.weights)):
            tensor.copy_(me.mine(parts))
        graph.replay()
        me.assert_close(total, batch.own(batch.used_weights().sum(1)), "bfloat16")
        arrived = [visits[:, me.rank].sum() for visits in batch.visits]
        me.assert_same(sources, np.cumsum(arrived, dtype="int32"))
    with pytest.raises(RuntimeError, match="must first be read in the graph"):
        _ = handle.psum_num_recv_tokens_per_expert


@pytest.mark.not_on_nccl
def test_each_replay_adds_its_waits(me):
    torch, buffer = me.kit.module, module_for(me).Buffer(me.group)
    batch = Batch(me, routing=routing_without_repeats)
    x, ids, weights = map(me.mine, (batch.x, batch.ids, batch.weights))
    sent, summed = waits = torch.zeros(2, 2, dtype=torch.int64, device="cuda")

    def step():
        rows, _, handle, *_ = buffer.low_latency_dispatch(
            x, ids, MOST, batch.experts, None, sent, use_fp8=False
        )
        buffer.low_latency_combine(rows, ids, weights, handle, combine_wait_recv_cost_stats=summed)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    waits.zero_()
    me.group.check()
    me.group.stats(reset=True)
    for _ in range(2):
        me.exact.barrier()
        time.sleep(0.5 * me.rank)
        graph.replay()
        me.group.check()
    seconds = me.numpy(waits) / 1e9
    np.testing.assert_allclose(seconds.sum(0), me.group.stats().waited_for, atol=0.01)
    assert me.rank or seconds[0, 1] > 0.7


@pytest.mark.parametrize("way", ["return_recv_hook", "async_finish", "start"])
def test_a_graph_of_many_layers_needs_the_memory_of_one(me, way):
    torch, buffer = me.kit.module, module_for(me).Buffer(me.group)
    experts, room, width = 64, 128, 4096
    x = torch.ones(4, width, dtype=torch.bfloat16, device="cuda")
    ids, weights = torch.arange(8, device="cuda").repeat(4, 1), torch.ones(4, 8, device="cuda")

    def finished(*results):
        *values, event, hook = results
        (hook or event.current_stream_wait)()
        return values

    def layer():
        if way == "start":
            given = x, ids, weights, experts, "padded", None, room
            d = uc.start(uc.moe_dispatch, *given, zero_fill=False, group=me.group).wait()
            return uc.start(uc.moe_combine, d.x, d.handle, weights=d.topk_weights).wait()
        sent = buffer.low_latency_dispatch(x, ids, room, experts, use_fp8=False, **{way: True})
        rows, _, handle = finished(*sent)
        return finished(*buffer.low_latency_combine(rows, ids, weights, handle, **{way: True}))[0]

    layer()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        totals = [layer() for _ in range(16)]
    graph.replay()
    assert all(torch.equal(total, 8 * x) for total in totals)
    assert torch.cuda.memory_reserved() - before < 2 * experts * room * width * x.itemsize
