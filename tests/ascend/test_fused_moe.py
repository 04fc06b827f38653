"""MoE dispatch and combine v2: which calls reach them, and that the results are the usual ones."""

import numpy as np
import pytest
from stand_in.counting import fused_ops, host_meetings, torch_ops, variables

import unicomm as uc
from unicomm._conformance.cases import model_shapes
from unicomm._conformance.cases.model_shapes import distinct_routing
from unicomm._conformance.moe_layer import Placed, check_layer, random_routing
from unicomm.plugin import moe_sent_ids, moe_tokens_by_source

# One group of a process has these ops, so each test closes its groups.
pytestmark = [pytest.mark.fails_group, pytest.mark.sizes(2), pytest.mark.frameworks("torch")]
PLAIN = {"tokens": (3, 2), "width": 32, "top_k": 2, "experts": 4, "dtype": "bfloat16"}


def fused(dispatches, combines):
    return fused_ops(
        npu_moe_distribute_dispatch_v2=dispatches, npu_moe_distribute_combine_v2=combines
    )


def layer(me, tokens, width, top_k, experts, dtype):
    x = [me.random([count, width], dtype) for count in tokens]
    return x, *distinct_routing(me, tokens, top_k, experts), experts


def dispatch(me, group=None):
    """The dispatch of ones, whose unweighted combine is therefore K."""
    _, ids, weights, experts = layer(me, **PLAIN)
    x = me.tensor(np.ones((len(ids[me.rank]), 32), "bfloat16"))
    return uc.moe_dispatch(x, me.mine(ids), me.mine(weights), experts, group=group or me.group)


def assert_combines(me, d, dtype="bfloat16", width=32):
    found = uc.moe_combine(me.kit.cast(d.x[:, :width], dtype), d.handle)
    me.assert_same(found, np.full((PLAIN["tokens"][me.rank], width), 2, dtype))


@pytest.mark.sizes(2, 3, 4)
def test_rows_and_gradients(me):
    with fused(3, 3):
        model_shapes.moe(me, "bfloat16")
        model_shapes.moe(me, "float16")
        model_shapes.moe_gradients(me)


@pytest.mark.chip("A3")
def test_a3(me):
    with fused(2, 2):
        model_shapes.moe(me, "bfloat16")
        model_shapes.moe_gradients(me)
        check_layer(me, *layer(me, **PLAIN), "expert")  # too narrow for A3


@pytest.mark.chip("950DT")
def test_the_950_has_no_documented_op(me):
    with fused(0, 0):
        model_shapes.moe(me, "bfloat16")


def test_a_rank_that_gets_no_rows(me):
    x, _, weights, experts = layer(me, **PLAIN)
    ids = [np.tile(np.int32([1, 0]), (len(part), 1)) for part in x]
    with fused(1, 1):
        check_layer(me, x, ids, weights, experts, "expert", strides="transposed")


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        ({}, {"layout": "rank"}, "layout='rank'"),
        ({}, {"quant": "mxfp8"}, "quant='mxfp8'"),
        ({}, {"max_tokens": 257}, "257 tokens"),
        ({"dtype": "float32"}, {}, "not float32"),
        ({"width": 40}, {}, "H=40 is not 32 to 7168 in steps of 32"),
        ({"width": 7200}, {}, "H=7200"),
        ({"top_k": 17, "experts": 32}, {}, "K=17"),
        ({"tokens": (3, 257)}, {}, "257 tokens"),
    ],
)
def test_a_declined_call_has_a_reason_and_the_usual_result(me, change, options, reason):
    *arrays, experts = layer(me, **PLAIN | change)
    options = {"layout": "expert"} | options
    found = uc.explain("moe_dispatch", *map(me.mine, arrays), experts, **options, group=me.group)
    if me.rank == 1 or "tokens" not in change:
        assert reason in found.declined["hccl.fused"]
    with fused(0, 0):
        check_layer(me, *arrays, experts, **options)


def test_what_v2_lacks_is_declined(me):
    *arrays, experts = layer(me, **PLAIN)
    x, *routing = *map(me.mine, arrays), experts
    for tokens, options, reason in (
        ((x, x), {}, "any_x"),
        (x, {"align": 2}, "align"),
    ):
        found = uc.explain("moe_dispatch", tokens, *routing, **options, group=me.group)
        assert reason in found.declined["hccl.fused"]
    d = uc.moe_dispatch(x, *routing, max_tokens=max(map(len, arrays[0])), group=me.group)
    assert "bias" in uc.explain("moe_combine", d.x, d.handle, bias=x).declined["hccl.fused"]


@pytest.mark.sizes(2, 3)
@pytest.mark.parametrize("max_tokens", [None, 7])
def test_unused_slots_repeats_many_experts_and_a_rank_without_tokens(me, max_tokens):
    with fused(3, 3):
        for counts, local, dtype in (
            ([7, 5], 1, "int32"),
            ([4, 0], 3, "int64"),
            ([7], 600, "int32"),
        ):
            tokens, experts = me.by_rank(counts), local * me.size
            x = [me.random([count, 32], "bfloat16") for count in tokens]
            routing = random_routing(me, tokens, 3, experts, dtype)
            check_layer(me, x, *routing, experts, "expert", max_tokens=max_tokens)


@pytest.mark.parametrize("zero_fill", [True, False])
def test_the_handle_serves_every_later_call(me, zero_fill):
    x, other = ([me.random([count, 32], "bfloat16") for count in (3, 2)] for _ in range(2))
    ids, weights = random_routing(me, (3, 2), 2, 4)
    options = {"max_tokens": 4, "zero_fill": zero_fill}
    with fused(1, 0):
        d = uc.moe_dispatch(*map(me.mine, (x, ids, weights)), 4, **options, group=me.group)
    placed = Placed(me, ids, weights, 4, **options)
    placed.assert_routing(d)
    placed.assert_tokens(d.x, x)
    placed.assert_tokens(uc.moe_redispatch(me.mine(other), d.handle), other)
    me.assert_same(moe_sent_ids(d.handle), ids[me.rank].astype(np.int32))
    came = [(table // 2 == me.rank).any(1).sum() for table in ids]
    me.assert_same(moe_tokens_by_source(d.handle), np.int32(came))


@pytest.mark.parametrize("max_tokens", [None, 4])
def test_a_dispatch_and_combine_are_cheap(me, max_tokens):
    *arrays, experts = layer(me, **PLAIN)
    inputs = [*map(me.mine, arrays)]
    for _ in range(3):
        with fused(1, 1), host_meetings() as meetings, torch_ops() as counts:
            d = uc.moe_dispatch(*inputs, experts, max_tokens=max_tokens, group=me.group)
            uc.moe_combine(d.x, d.handle, weights=d.topk_weights)
    assert counts["ops"] <= 40
    assert not counts["integer sorts"]
    assert counts["host reads"] == meetings.call_count == (0 if max_tokens else 1)


@pytest.mark.parametrize("stray", [4, -2, 2**40])
def test_an_id_out_of_range(me, stray):
    x, ids, weights, experts = layer(me, **PLAIN)
    good = [*map(me.mine, (x, ids, weights))]
    bad = me.mine(ids)
    bad[1, 0] = stray
    with pytest.raises(ValueError, match=f"holds {stray},"):
        uc.moe_dispatch(good[0], bad, good[2], experts, group=me.group)
    uc.moe_dispatch(*good, experts, max_tokens=3, group=me.group)

    def dispatch_and_check():
        uc.moe_dispatch(good[0], bad, good[2], experts, max_tokens=3, group=me.group)
        me.group.check()

    with pytest.raises(uc.CommError, match=f"held {stray}, which is no expert"):
        dispatch_and_check()


def test_few_a2_ranks_need_a_newer_cann(me):
    *arrays, experts = layer(me, **PLAIN)
    with variables(STAND_IN_CANN="8.5.0"), fused(0, 0):
        found = uc.explain("moe_dispatch", *map(me.mine, arrays), experts, group=me.group)
        assert found.declined["hccl.fused"] == "it needs CANN 9.0 or later, not 8.5"
        check_layer(me, *arrays, experts, "expert")


@pytest.mark.parametrize("megabytes", [5, pytest.param(2, marks=pytest.mark.chip("A3"))])
def test_the_buffer_must_be_large_enough(me, megabytes):
    with variables(HCCL_BUFFSIZE=str(megabytes)), fused(1, 1):
        for count in (64, 65):  # by each generation's formula, 64 tokens fill it
            check_layer(me, *layer(me, **PLAIN | {"tokens": (1, count), "width": 1024}), "expert")


def test_handles_are_reusable_and_in_any_order(me):
    with fused(2, 2):  # the second dispatch first ends the other's pair
        first, second = dispatch(me), dispatch(me)
        for d in (first, second, second, first):
            assert_combines(me, d)


def test_a_combine_of_another_dtype_or_width_is_portable(me):
    with fused(1, 1):  # the first ends the pair with zeros
        x, ids, weights, experts = layer(me, **PLAIN | {"width": 64})
        ones = me.tensor(np.ones_like(x[me.rank]))
        d = uc.moe_dispatch(ones, me.mine(ids), me.mine(weights), experts, group=me.group)
        assert_combines(me, d, "float32", 64)
        assert_combines(me, d, "float16", 64)
        assert_combines(me, d, "bfloat16", 32)


def test_a_deterministic_group_keeps_its_own_sum(me):
    with fused(0, 0):
        assert_combines(me, dispatch(me, me.exact))


def test_one_open_group_has_the_ops(me):
    with me.group.split(0) as first, fused(1, 1):
        assert_combines(me, dispatch(me, first))
        assert_combines(me, dispatch(me))
    with fused(1, 1):
        assert_combines(me, dispatch(me))


def test_without_memory_for_a_second_communicator(me):
    uc.all_reduce(me.tensor(np.ones(1, np.float32)), group=me.group)
    with variables(STAND_IN_FAILS_INIT="1"), fused(0, 0):
        assert_combines(me, dispatch(me))


@pytest.mark.frameworks("paddle", "mixed")
def test_a_group_with_paddle_falls_back(me):
    with fused(0, 0):
        model_shapes.moe(me, "bfloat16")
