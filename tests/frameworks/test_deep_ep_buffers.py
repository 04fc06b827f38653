"""The module `deep_ep` of each framework, against NumPy."""

import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import deep_ep_checks as checks
import unicomm as uc
from deep_ep_checks import LOCAL, MOST, Batch, layout_keywords, low_latency_dispatch, module_for
from dense import quantize_fp8
from jobs import come_late, wait_until
from moe_layer import routing_without_repeats
from ranks import Pool, Team
from unicomm.plugin import Streams, framework_of

pytestmark = pytest.mark.frameworks("torch", "paddle")


@pytest.mark.frameworks("torch", "paddle", "mixed")
def test_normal_mode(me):
    checks.check_normal_mode(me)


@pytest.mark.frameworks("torch", "paddle", "mixed")
def test_low_latency_mode(me):
    checks.check_low_latency_mode(me)


@pytest.mark.sizes(2)
def test_low_latency_takes_tokens_that_repeat_an_expert(me):
    checks.check_repeated_experts(me)


@pytest.mark.frameworks("torch")
def test_elastic_buffer(me):
    checks.check_elastic_buffer(me)


@pytest.mark.frameworks("torch")
@pytest.mark.cpu_only
@pytest.mark.parametrize("only_required", ["", "1"])
def test_on_a_backend_that_moves_rows_directly(jobs, only_required):
    def steps(me):
        from vendor_plugin import RUNS

        checks.check_normal_mode(me)
        checks.check_elastic_buffer(me)
        RUNS.clear()
        checks.check_low_latency_mode(me)
        ran = dict(RUNS)
        checks.check_repeated_experts(me)
        return ran

    site = jobs.plugin((Path(checks.__file__).parent / "direct_steps.py").read_text())
    env = {"PYTHONPATH": str(site), "ONLY_REQUIRED_STEPS": only_required}
    with Pool(size=2, env=env) as pool:
        ran, _ = pool.run(steps, Team("torch", 2))
    dispatches, combines = 6, 9
    if only_required:
        assert ran == {
            "dispatch_rows": dispatches,
            "spread_rows": combines,
            "collect_rows": combines,
        }
    else:
        assert ran == {"dispatch_batches": dispatches, "collect_slots": combines}


@pytest.mark.sizes(2)
@pytest.mark.frameworks("torch")
@pytest.mark.parametrize("way", [{}, {"async_finish": True}])
def test_waits_go_to_the_late_rank_and_to_the_call_that_it_was_late_for(me, way):
    buffer, batch = module_for(me).Buffer(me.group), Batch(me, routing=routing_without_repeats)
    x, ids, weights = map(me.mine, (batch.x, batch.ids, batch.weights))

    def finished(*results):
        if way:
            results[-2].current_stream_wait()
        return results

    def layer(delay):
        sent, summed = (me.tensor(np.full(2, 10**12)) for _ in range(2))
        options = {"use_fp8": False, "dispatch_wait_recv_cost_stats": sent, **way}
        rows, _, handle, *_ = finished(
            *low_latency_dispatch(me, buffer, x, ids, batch.experts, **options)
        )
        me.numpy(rows)
        me.exact.barrier()
        if me.rank:
            come_late(me.group, delay)
        options = {"combine_wait_recv_cost_stats": summed, **way}
        total, *_ = finished(*buffer.low_latency_combine(rows, ids, weights, handle, **options))
        me.assert_close(total, batch.own(batch.used_weights().sum(1)), "bfloat16")
        return (np.array([me.numpy(sent), me.numpy(summed)]) - 10**12) / 1e9

    layer(0)
    me.group.stats(reset=True)
    seconds = layer(0.6)
    np.testing.assert_allclose(seconds.sum(0), me.group.stats().waited_for, atol=0.1)
    assert not seconds[:, me.rank].any()
    assert me.rank or seconds[1, 1] > 0.3


@pytest.mark.sizes(2)
def test_rounded_scales_and_statistics_without_gradients(me):
    deep_ep, fw = module_for(me), me.kit.module
    if me.framework == "paddle":  # PaddleFleet's has DeepEP's own arguments
        from paddlefleet_ops import deep_ep, is_hybrid_ep_available, is_sonic_moe_available

        assert is_hybrid_ep_available() is is_sonic_moe_available() is False
    for hidden, words in ((1024, 2), (600, 2), (7168, 14)):
        batch = Batch(me, hidden, routing_without_repeats)
        placed = batch.placed(layout="padded", max_tokens=MOST)
        data, scales = quantize_fp8(np.concatenate(batch.x), power_of_two=True)
        exponents = np.zeros((len(scales), 4 * words), np.uint8)
        exponents[:, : scales.shape[1]] = np.log2(scales) + 127
        with fw.inference_mode() if me.framework == "torch" else fw.no_grad():
            buffer, totals = deep_ep.Buffer(me.group), me.tensor(np.zeros(LOCAL, "int32"))
            given = me.mine(batch.x), me.mine(batch.ids), MOST, batch.experts, totals
            for packs, expected in ((False, scales), (True, exponents.view(np.int32))):
                pair, *_, hook = buffer.low_latency_dispatch(
                    *given, round_scale=True, use_ue8m0=packs, return_recv_hook=True
                )
                hook()
                assert checks.strides(me, pair[1])[1:] == (1, MOST * me.size)
                placed.assert_tokens(pair[0], [data.view(checks.E4M3)])
                placed.assert_tokens(pair[1], [expected])
        me.assert_same(totals, 2 * placed.arrivals.counts.astype("int32"))


@pytest.mark.sizes(2)
@pytest.mark.cpu_only
def test_asynchronous_calls_return_before_a_peer_has_come(me, tmp_path):
    buffer, batch = module_for(me).Buffer(me.group), Batch(me, routing=routing_without_repeats)
    x, ids, weights = map(me.mine, (batch.x, batch.ids, batch.weights))
    layout = layout_keywords(buffer, ids, batch.experts)
    rows, *_, handle, _ = buffer.dispatch(x, topk_idx=ids, **layout)
    padded = low_latency_dispatch(me, buffer, x, ids, batch.experts, use_fp8=False)[0]
    if me.rank == 1:
        wait_until((tmp_path / "returned").exists)
    given = x.clone()
    again, *_, first = buffer.dispatch(given, handle=handle, async_finish=True)
    given.set_() if me.framework == "torch" else given._clear_to_zero_allocation()
    total, _, second = buffer.combine(again, handle, previous_event=first, async_finish=True)
    _, _, handle, *_ = low_latency_dispatch(
        me, buffer, x, ids, batch.experts, use_fp8=False, return_recv_hook=True
    )
    weighted, _, hook = buffer.low_latency_combine(
        padded, ids, weights, handle, return_recv_hook=True
    )
    (tmp_path / "returned").touch()
    # They also go on with nobody waiting for them.
    wait_until(lambda: me.numpy(again).tobytes() == me.numpy(rows).tobytes())
    with second:
        pass
    me.assert_close(total, batch.own(batch.visits[me.rank].sum(1)), "bfloat16")
    hook()
    me.assert_close(weighted, batch.own(batch.used_weights().sum(1)), "bfloat16")


@pytest.mark.sizes(2)
def test_inputs_may_change_before_the_hook(me):
    buffer, batch = module_for(me).Buffer(me.group), Batch(me, routing=routing_without_repeats)
    x, ids, weights = (me.mine(each).clone() for each in (batch.x, batch.ids, batch.weights))
    sent_ids, options = ids.clone(), {"use_fp8": False, "return_recv_hook": True}
    time.sleep(0.1 * (len(x) == 0))  # the rank with tokens writes before its peer has come
    rows, _, handle, _, hook = low_latency_dispatch(me, buffer, x, ids, batch.experts, **options)
    x[:], ids[:] = 0, -1
    hook()
    total, _, hook = buffer.low_latency_combine(
        rows, sent_ids, weights, handle, return_recv_hook=True
    )
    rows[:], sent_ids[:], weights[:] = 0, -1, 0
    hook()
    me.assert_close(total, batch.own(batch.used_weights().sum(1)), "bfloat16")


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_ep_buffer_defers_its_results_and_reads_the_bias_at_the_wait(me):
    deep_ep, batch = module_for(me), Batch(me)
    buffer = deep_ep.EPBuffer(me.group, None, MOST)
    x, ids, weights = map(me.mine, (batch.x, batch.ids, batch.weights))
    late = {"async_with_compute_stream": True, "defer_epilogue": True}
    event = buffer.dispatch(x, ids, weights, num_experts=batch.experts, do_cpu_sync=False, **late)
    rows, _, row_weights, handle = event.wait()
    batch.placed(layout="rank", max_tokens=MOST).assert_tokens(rows, batch.x)
    event = buffer.combine(rows, handle, row_weights, bias := 0 * x, **late)
    bias += x
    total, returned = event.current_stream_wait()
    me.assert_close(total, batch.own(batch.visits[me.rank].sum(1) + 1), "bfloat16")
    me.assert_same(returned, batch.used_weights())
    # `async_with_compute_stream` comes one place earlier than in ElasticBuffer.
    total, _ = checks.waited(buffer.combine(rows, handle, None, x, 0, 0, None, True), True)
    me.assert_close(total, batch.own(batch.visits[me.rank].sum(1) + 1), "bfloat16")
    with pytest.raises(uc.UnsupportedError, match="lb_allocation_plan_or_num_bytes"):
        deep_ep.EPBuffer(me.group, lb_allocation_plan_or_num_bytes=1)


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
@pytest.mark.parametrize(("allows", "expected"), [(True, 256), (False, 258)])
def test_multiple_reductions_add_on_the_experts_rank(me, allows, expected):
    """In bfloat16, 256 + 1 is 256."""
    buffer = module_for(me).ElasticBuffer(me.group, allow_multiple_reduction=allows)
    ids, weights = me.tensor(np.array([[0, 1, 2]])), me.tensor(np.float32([[256, 1, 1]]))
    x = me.tensor(np.ones((1, 8), "bfloat16"))
    rows, _, weights, handle, _ = buffer.dispatch(x, ids, weights, num_experts=4, do_expand=True)
    total, *_ = buffer.combine((rows * weights[:, None]).bfloat16(), handle)
    me.assert_same(total, np.full((1, 8), expected, "bfloat16"))


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_what_an_elastic_buffer_tells_of_itself(me):
    deep_ep = module_for(me)
    sizes = (128, 2048, 4), (129, 2048, 4), (129, 2049, 4), (129, 2049, 5)
    hints = [deep_ep.ElasticBuffer.get_buffer_size_hint(me.group, *each) for each in sizes]
    assert hints == sorted(set(hints))
    buffer = deep_ep.ElasticBuffer(me.group, None, 0, *sizes[0], num_allocated_qps=9)
    assert buffer.num_bytes == hints[0]
    assert buffer.get_theoretical_num_qps(20) <= buffer.num_allocated_qps == 9
    assert buffer.get_physical_domain_size() == deep_ep.get_logical_domain_size(me.group) == (1, 2)


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
@pytest.mark.cpu_only
def test_an_elastic_buffers_timeout_is_its_own(me):
    buffer, batch = module_for(me).ElasticBuffer(me.group, num_gpu_timeout_secs=0.5), Batch(me)
    if me.rank == 0:
        with pytest.raises(uc.CommTimeoutError, match=r"0\.5 s"):
            buffer.dispatch(me.mine(batch.x), me.mine(batch.ids), num_experts=batch.experts)
    me.group.barrier()  # rank 1 waits here for longer than that
    buffer.destroy()


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
@pytest.mark.cpu_only
def test_repeats_that_overflow_the_expanded_rows_raise(me):
    buffer = module_for(me).ElasticBuffer(me.group, num_max_tokens_per_rank=1)
    x, ids = me.tensor(me.random([1, 4])), me.tensor(np.full((1, 3), me.rank))
    with pytest.raises(RuntimeError, match="repeat an expert have overflowed"):
        buffer.dispatch(x, ids, num_experts=2, do_expand=True, do_cpu_sync=False)


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_a_tracer_keeps_asynchronous_calls_or_is_refused(me):
    from torch.fx.experimental.proxy_tensor import make_fx

    deep_ep, traced, batch = module_for(me), Batch(me), Batch(me)
    elastic, when = deep_ep.ElasticBuffer(me.group, None, 0, MOST), {"async_with_compute_stream": 1}

    def layer(x, ids):
        sent = elastic.dispatch(x, ids, num_experts=batch.experts, do_cpu_sync=False, **when)
        rows, _, _, handle = checks.waited(sent, True)
        return checks.waited(elastic.combine(2 * rows, handle, **when), True)[0]

    def low_latency(x, ids):
        buffer = deep_ep.Buffer(me.group)
        return low_latency_dispatch(me, buffer, x, ids, batch.experts, async_finish=True)[1]

    examples = me.mine(traced.x), me.mine(traced.ids)
    total = make_fx(layer)(*examples)(me.mine(batch.x), me.mine(batch.ids))
    me.assert_close(total, batch.own(2 * batch.visits[me.rank].sum(1)), "bfloat16")
    with pytest.raises(uc.UnsupportedError, match="cannot be traced"):
        make_fx(low_latency)(*examples)
    with pytest.raises(ValueError, match="dispatch: x is a FakeTensor"):
        make_fx(layer, tracing_mode="fake")(*examples)


@pytest.mark.sizes(2)
def test_sm_counts_bound_the_call_and_no_other(me):
    deep_ep, batch, seen = module_for(me), Batch(me), []
    buffer, peers = deep_ep.Buffer(me.group), me.group._owner.planner.peers
    ids = me.mine(batch.ids)
    rows, *_, handle, _ = buffer.dispatch(
        me.mine(batch.x), topk_idx=ids, **layout_keywords(buffer, ids, batch.experts)
    )
    combine = uc.moe_combine
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            uc, "moe_combine", lambda *a, **k: seen.append(peers.max_sms) or combine(*a, **k)
        )
        buffer.combine(rows, handle, config=deep_ep.Config(6))
        buffer.combine(rows, handle, config=object())  # as opaque as Paddle's compiled one
        deep_ep.Buffer.set_num_sms(8)
        try:
            assert deep_ep.Buffer.get_combine_config(2).num_sms == deep_ep.Buffer.num_sms == 8
            buffer.combine(rows, handle)
        finally:
            deep_ep.Buffer.set_num_sms(20)
    assert (*seen, peers.max_sms) == (6, 20, 8, None)


@pytest.mark.sizes(2)
def test_what_cannot_be_honoured_raises(me):
    deep_ep = module_for(me)
    buffer, x = deep_ep.Buffer(me.group), me.tensor(me.random([2, 8]))
    ids, weights = me.tensor(np.array([[0], [1]])), me.tensor(me.random([2, 1]))
    layout = {"topk_idx": ids, **layout_keywords(buffer, ids, 2)}
    rows, *_, handle, _ = buffer.dispatch(x, **layout)
    padded, _, padded_handle, *_ = low_latency_dispatch(me, buffer, x, ids, 2, use_fp8=False)
    slots = ids, weights, padded_handle

    def refused(text, call, *args, **kwargs):
        with pytest.raises(ValueError, match=text):
            call(*args, **kwargs)

    copied = {**layout, "is_token_in_rank": layout["is_token_in_rank"].clone()}
    me.assert_same(buffer.dispatch(x, **copied)[0], me.numpy(rows))
    refused("2 times a bound on every rank's", buffer.dispatch, x, num_worst_tokens=2, **layout)
    refused("expert_alignment must be", buffer.dispatch, x, expert_alignment=0, **layout)
    refused("num_tokens_per_expert must be a tensor", buffer.dispatch, x, topk_idx=ids)
    refused("must be None with a handle", buffer.dispatch, x, handle, topk_idx=ids)
    refused("must be an event", buffer.combine, rows, handle, previous_event="soon")
    refused("must be a NormalHandle", buffer.combine, rows, padded_handle)
    refused("topk_weights is float32", buffer.combine, rows, handle, x)
    refused("bias is float32", buffer.combine, rows, handle, bias=(x, weights))
    refused("another group", deep_ep.Buffer(me.exact).combine, rows, handle)
    refused("not divisible", buffer.get_dispatch_layout, ids, 3)
    refused("zero_copy needs", buffer.low_latency_combine, padded, *slots, zero_copy=True)
    refused("the dispatch gave", buffer.low_latency_combine, padded[:, :1], *slots)
    refused(
        "those of the dispatch", buffer.low_latency_combine, padded, ids[:1], weights[:1], slots[2]
    )
    layout["is_token_in_rank"][0] = False
    refused("contradict topk_idx", buffer.dispatch, x, **layout)
    stray = me.tensor(np.array([[0], [7]]))
    refused("holds 7", buffer.dispatch, x, topk_idx=stray, **layout_keywords(buffer, stray, 2))

    if me.framework == "paddle":
        refused("support expertwise_scale", buffer.low_latency_dispatch, x, ids, x, 2, 2)
        refused("must be 128", buffer.low_latency_dispatch, x, ids, None, 2, 2, num_per_channel=-1)
    else:
        for name in ("use_nvfp4", "x_global_scale"):
            refused(f"support {name}", buffer.low_latency_dispatch, x, ids, 2, 2, **{name: x})
        signals = "overlap", "src_signals", "comp_signal"
        for name in ("use_logfmt", *signals):
            refused(f"support {name}", buffer.low_latency_combine, padded, *slots, **{name: x})
        square = {"combine_wait_recv_cost_stats": me.tensor(np.zeros((2, 2), "int64"))}
        refused(r"must be int64\[2\]", buffer.low_latency_combine, padded, *slots, **square)
        refused("needs round_scale", buffer.low_latency_dispatch, x, ids, 2, 2, use_ue8m0=True)
        with pytest.raises(uc.UnsupportedError, match="enable_shrink"):
            deep_ep.Buffer(me.group, enable_shrink=True)
        elastic = deep_ep.ElasticBuffer(me.group)
        refused("num_experts must be", elastic.dispatch, x, ids)
        refused(
            "more than max_tokens=0", elastic.dispatch, x, ids, num_experts=2, do_cpu_sync=False
        )
        kept = elastic.dispatch(x, ids, num_experts=2)[3]
        refused("the handle's is False", elastic.dispatch, x, handle=kept, do_expand=True)

    me.assert_same(buffer.combine(rows, handle)[0], me.numpy(x))
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.combine(rows, handle)


class RecordedStreams(Streams):
    """A stream is the set of all the work that it has, or has waited for."""

    def __init__(self):
        self.now, self.protected = set(), []

    def new(self):
        return set()

    def current(self):
        return self.now

    def call_on(self, stream, current, call):
        self.now = stream
        try:
            stream.add("a call")
            return call()
        finally:
            self.now = current

    def mark(self, stream):
        return frozenset(stream)

    def hold(self, stream, event):
        stream |= event

    def is_reached(self, event):
        return False

    def protect(self, tensor, stream):
        self.protected.append((id(tensor), id(stream)))
        return True


@pytest.mark.sizes(1)
@pytest.mark.cpu_only
def test_what_the_streams_wait_for(me):
    deep_ep, batch, streams = module_for(me), Batch(me), RecordedStreams()
    buffer, compute, ids = deep_ep.Buffer(me.group.split(0)), streams.now, me.mine(batch.ids)
    layout = layout_keywords(buffer, ids, batch.experts)
    rows, *_, handle, _ = buffer.dispatch(me.mine(batch.x), topk_idx=ids, **layout)

    def combine(**options):
        return buffer.combine(rows, handle, async_finish=True, **options)

    def as_on_a_device(group, name, calls, operands, max_sms, after):
        place = framework, framework.device(rows)
        return group._owner.start_on_device(name, calls, *place, operands, max_sms, after)

    framework = framework_of(rows)
    with buffer.group, pytest.MonkeyPatch.context() as patch:
        patch.setattr("_unicomm_shared.deep_ep.scheduling.enqueue", as_on_a_device)
        patch.setattr(type(framework), "streams", lambda self, device: streams)
        patch.setattr(type(framework), "stream", lambda self, device: id(streams.now))
        for module in ("base", "normal", "scheduling"):
            patch.setattr(f"_unicomm_shared.deep_ep.{module}.streams_of", lambda tensor: streams)
        communication = buffer.get_comm_stream()
        compute.clear()
        early = buffer.capture()
        buffer.combine(rows, handle)
        compute.add("a use of a handle in place")
        combine(previous_event=early)
        assert "a use of a handle in place" in communication

        compute.add("before the event")
        before = buffer.capture()
        compute.add("after the event")
        total, _, done = combine(previous_event=before)
        assert "before the event" in communication
        assert "after the event" not in communication
        assert "a call" not in compute
        assert (id(total), id(compute)) in streams.protected
        done.current_stream_wait()
        assert "a call" in compute

        combine()
        assert "after the event" in communication
        kept, handle = weakref.ref(handle), None
        assert kept() is not None  # its calls have not ended
        kept, total = weakref.ref(total), None
        assert kept() is None  # an event does not hold its call's results
