"""DeepEP's buffers against NumPy, for one rank of any pool."""

import itertools

import ml_dtypes
import numpy as np

from dense import quantize_fp8, uneven
from moe_layer import Placed, random_routing, routing_without_repeats

TOP_K, LOCAL, MOST, HIDDEN = 3, 2, 6, 10
E4M3 = ml_dtypes.float8_e4m3fn


def module_for(me):
    if me.framework == "torch":
        import deep_ep
    else:
        import unicomm_paddle

        unicomm_paddle.install()
        from paddle.distributed.communication import deep_ep
    return deep_ep


def strides(me, tensor):
    return tuple(tensor.stride() if me.framework == "torch" else tensor.strides)


class Batch:
    """Every rank's tokens and routing. From two ranks on, one has no tokens."""

    def __init__(self, me, hidden=HIDDEN, routing=random_routing):
        self.me, self.experts, sizes = me, LOCAL * me.size, uneven(me.size)
        self.ids, self.weights = routing(me, sizes, TOP_K, self.experts)
        self.x = [me.random([count, hidden], "bfloat16") for count in sizes]
        pairs = [quantize_fp8(x) if len(x) else self._no_fp8(hidden) for x in self.x]
        self.fp8 = [data.view(E4M3) for data, _ in pairs], [scales for _, scales in pairs]
        self.own_ids = self.ids[me.rank]
        #: `[T, W]` for each rank.
        self.visits = [(ids[:, :, None] // LOCAL == np.arange(me.size)).any(1) for ids in self.ids]

    def placed(self, **options):
        return Placed(self.me, self.ids, self.weights, self.experts, zero_fill=False, **options)

    def pair(self):
        return self.me.mine(self.fp8[0]), self.me.mine(self.fp8[1], "transposed")

    def assert_pair(self, placed, pair):
        for found, parts in zip(pair, self.fp8, strict=True):
            placed.assert_tokens(found, parts)

    def own(self, factors):
        return self.x[self.me.rank].astype(np.float64) * factors[:, None]

    def used_weights(self):
        return np.where(self.own_ids >= 0, self.weights[self.me.rank], np.float32(0))

    @staticmethod
    def _no_fp8(hidden):
        return np.empty((0, hidden), np.uint8), np.empty((0, -(-hidden // 128)), np.float32)


def waited(result, is_async):
    *values, event = result
    assert (event.event is not None) == is_async
    event.current_stream_wait()
    return values


def layout_keywords(buffer, ids, experts, **options):
    per_rank, per_host, per_expert, in_rank, event = buffer.get_dispatch_layout(
        ids, experts, **options
    )
    return {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_rdma_rank": per_host,
        "num_tokens_per_expert": per_expert,
        "is_token_in_rank": in_rank,
        "previous_event": event,
    }


def check_normal_mode(me):
    buffer, batch = module_for(me).Buffer(me.group), Batch(me)
    x, ids, weights = map(me.mine, (batch.x, batch.ids, batch.weights))
    visits = batch.visits[me.rank]
    for is_async, worst in itertools.product((False, True), (0, MOST * me.size)):
        placed = batch.placed(layout="rank", max_tokens=MOST if worst else None)
        counts, when = placed.arrivals.counts, {"async_finish": is_async}
        layout = layout_keywords(
            buffer, ids, batch.experts, previous_event=buffer.capture(), **when
        )
        options = {"expert_alignment": 4, "num_worst_tokens": worst, **layout, **when}
        rows, row_ids, row_weights, listed, handle = waited(
            buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **options), is_async
        )
        me.assert_same(layout["is_token_in_rank"], visits)
        me.assert_same(layout["num_tokens_per_rank"], visits.sum(0).astype("int32"))
        per_expert = np.bincount(batch.own_ids[batch.own_ids >= 0], minlength=batch.experts)
        me.assert_same(layout["num_tokens_per_expert"], per_expert.astype("int32"))
        placed.assert_tokens(rows, batch.x)
        me.assert_same(row_ids, placed.rows(placed.arrivals.ids, -1))
        me.assert_same(row_weights, placed.rows(placed.arrivals.weights))
        assert listed == ([] if worst else (np.ceil(counts / 4) * 4).tolist())

        pair, *others = waited(buffer.dispatch(batch.pair(), handle=handle, **when), is_async)
        assert others == [None] * 4
        batch.assert_pair(placed, pair)

        for bias, copies in ((None, 0), (x, 1), ((x, x), 2)):
            total, returned = waited(
                buffer.combine(rows, handle, topk_weights=row_weights, bias=bias, **when), is_async
            )
            me.assert_close(total, batch.own(visits.sum(1) + copies), "bfloat16")
            me.assert_same(returned, batch.used_weights())

        # With no ids, the layout alone routes.
        pair, no_ids, no_weights, alone, handle = waited(
            buffer.dispatch(batch.pair(), **options), is_async
        )
        assert (no_ids, no_weights, alone) == (None, None, listed)
        batch.assert_pair(placed, pair)
        total, no_weights = waited(buffer.combine(rows, handle, **when), is_async)
        assert no_weights is None
        me.assert_close(total, batch.own(visits.sum(1)), "bfloat16")


def low_latency_dispatch(me, buffer, x, ids, experts, **options):
    no_scale = [None] * (me.framework == "paddle")
    return buffer.low_latency_dispatch(x, ids, *no_scale, MOST, experts, **options)


def check_low_latency_mode(me):
    buffer = module_for(me).Buffer(me.group, low_latency_mode=True)
    batch = Batch(me, 130, routing_without_repeats)
    placed = batch.placed(layout="padded", max_tokens=MOST)
    x, ids, weights = map(me.mine, (batch.x, batch.ids, batch.weights))
    # Each expert multiplies by its number, and leaves NaN in its unused rows.
    numbers = LOCAL * me.rank + np.arange(LOCAL)[:, None, None]
    y = (placed.tokens(batch.x, np.nan).astype("float32") * numbers).astype("bfloat16")
    factors = batch.used_weights() * batch.own_ids

    for when in ({}, {"async_finish": True}, {"return_recv_hook": True}):

        def finished(*results, when=when):
            *values, event, hook = results
            assert (event.event is not None) == ("async_finish" in when)
            assert (hook is not None) == ("return_recv_hook" in when)
            (hook or event.current_stream_wait)()
            return values

        def combined(*args, when=when, **options):
            return finished(*buffer.low_latency_combine(*args, **options, **when))[0]

        pair, counts, _ = finished(*low_latency_dispatch(me, buffer, x, ids, batch.experts, **when))
        me.assert_same(counts, placed.arrivals.counts.astype("int32"))
        room = MOST * me.size
        assert strides(me, pair[1]) == (2 * room, 1, room)
        batch.assert_pair(placed, pair)

        rows, _, handle = finished(
            *low_latency_dispatch(me, buffer, x, ids, batch.experts, use_fp8=False, **when)
        )
        placed.assert_tokens(rows, batch.x)
        total = combined(me.tensor(y), ids, weights, handle)
        me.assert_close(total, batch.own(factors.sum(1)), "bfloat16")

        # The slots in another order, and one of them dropped.
        fewer = np.where(np.arange(TOP_K) == 0, -1, batch.own_ids)[:, ::-1]
        slots = me.tensor(fewer), me.tensor(batch.weights[me.rank][:, ::-1])
        out = me.tensor(np.zeros_like(batch.x[me.rank]))
        assert combined(me.tensor(y), *slots, handle, out=out) is out
        me.assert_close(out, batch.own(factors[:, 1:].sum(1)), "bfloat16")

        buffer.get_next_low_latency_combine_buffer(handle)[:] = me.tensor(y)
        total = combined(rows, ids, weights, handle, zero_copy=True)
        me.assert_close(total, batch.own(factors.sum(1)), "bfloat16")


def check_repeated_experts(me):
    """Padding tokens fill the buffer with one expert's slots, and one real token repeats too."""
    buffer, experts = module_for(me).Buffer(me.group, low_latency_mode=True), LOCAL * me.size
    ids = np.full((MOST, TOP_K), experts - 1)
    ids[0] = 1, 0, 1
    x = me.each([MOST, HIDDEN], "bfloat16")[me.rank]
    weights = np.tile(np.float32([0.5, 0.25, 2]), (MOST, 1))
    given = me.tensor(x), me.tensor(ids)
    rows, counts, handle, *_ = low_latency_dispatch(me, buffer, *given, experts, use_fp8=False)
    per_expert = (ids[:, :, None] == np.arange(experts)).any(1).sum(0) * me.size
    me.assert_same(counts, per_expert[LOCAL * me.rank :][:LOCAL].astype("int32"))
    numbers = LOCAL * me.rank + np.arange(LOCAL)[:, None, None] + 1
    with np.errstate(all="ignore"):  # unused rows hold anything
        y = me.tensor((me.numpy(rows).astype("float32") * numbers).astype("bfloat16"))
    total, *_ = buffer.low_latency_combine(y, given[1], me.tensor(weights), handle)
    me.assert_close(total, x * (weights * (ids + 1)).sum(1, keepdims=True), "bfloat16")


def check_elastic_buffer(me):
    buffer = module_for(me).ElasticBuffer(me.group, num_max_tokens_per_rank=MOST)
    batch = Batch(me, 130)
    x, ids, weights = map(me.mine, (batch.x, batch.ids, batch.weights))
    sources = np.cumsum([visits[:, me.rank].sum() for visits in batch.visits], dtype="int32")
    for expand, exact, is_async in itertools.product((False, True), repeat=3):
        placement = {"layout": "expert", "align": 4} if expand else {"layout": "rank"}
        placed = batch.placed(**placement, max_tokens=None if exact else MOST)
        if expand and not exact:  # as many as DeepEP gives
            placed.dims = ((me.size * MOST * min(TOP_K, LOCAL) + 3 * LOCAL) // 4 * 4,)
        counts, when = placed.arrivals.counts, {"async_with_compute_stream": is_async}
        totals = me.tensor(np.ones(LOCAL, "int32"))
        dispatched = buffer.dispatch(
            batch.pair(),
            ids,
            weights,
            totals,
            batch.experts,
            expert_alignment=4,
            previous_event=buffer.capture(),
            previous_event_before_epilogue=buffer.capture() if expand else None,
            do_cpu_sync=exact,
            do_expand=expand,
            use_tma_aligned_col_major_sf=True,
            **when,
        )
        pair, row_ids, row_weights, handle = waited(dispatched, is_async)
        batch.assert_pair(placed, pair)
        if len(pair[1]):
            assert pair[1].stride() == (1, np.ceil(len(pair[1]) / 4) * 4)
        expected_weights = placed.rows(placed.arrivals.weights)
        expected_weights = expected_weights[:, 0] if expand else expected_weights
        me.assert_same(row_weights, expected_weights)
        me.assert_same(totals, (counts + 1).astype("int32"))

        aligned = (np.ceil(counts / 4) * 4).astype("int32")
        ends = aligned.cumsum() - (aligned - counts) * expand
        assert handle.num_recv_tokens_per_expert_list == (aligned.tolist() if exact else [])
        assert handle.num_recv_tokens == (sources[-1] if exact else MOST * me.size)
        me.assert_same(handle.psum_num_recv_tokens_per_expert, ends.astype("int32"))
        me.assert_same(handle.psum_num_recv_tokens_per_scaleup_rank, sources)
        me.assert_same(handle.num_unaligned_recv_tokens_per_expert, counts.astype("int32"))
        me.assert_same(handle.topk_idx, batch.own_ids)

        along = {"handle": handle, "do_expand": expand, "do_zero_padding": expand, **when}
        for given in (None, 2 * weights):
            rows, again_ids, doubled, same = waited(
                buffer.dispatch(x, topk_weights=given, **along), is_async
            )
            assert same is handle
            assert (doubled is None) == (given is None)
            if expand:
                assert (row_ids, again_ids) == (None, None)
                me.assert_same(rows, placed.tokens(batch.x))
            else:
                placed.assert_tokens(rows, batch.x)
                for found in (row_ids, again_ids):
                    me.assert_same(found, placed.rows(placed.arrivals.ids, -1))
        me.assert_same(doubled, 2 * expected_weights)

        total, returned = waited(buffer.combine(rows, handle, row_weights, x, **when), is_async)
        copies = (batch.own_ids >= 0 if expand else batch.visits[me.rank]).sum(1)
        me.assert_close(total, batch.own(copies + 1), "bfloat16")
        me.assert_same(returned, batch.used_weights())
    buffer.barrier(with_cpu_sync=True)
