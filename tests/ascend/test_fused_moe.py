"""MoE dispatch and combine v2: which calls reach them, and that the results are the usual ones."""

import numpy as np
import pytest
from stand_in.counting import fused_ops, variables

import unicomm as uc
from unicomm._conformance.cases import model_shapes
from unicomm._conformance.cases.model_shapes import distinct_routing
from unicomm._conformance.moe_layer import check_layer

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
        ({}, {"layout": "rank"}, '"expert" layout'),
        ({}, {"quant": "mxfp8"}, "MXFP8"),
        ({}, {"max_tokens": 4}, "max_tokens"),
        ({"dtype": "float32"}, {}, "not float32"),
        ({"width": 40}, {}, "H=40 is not 32 to 7168 in steps of 32"),
        ({"width": 7200}, {}, "H=7200"),
        ({"top_k": 17, "experts": 32}, {}, "K=17"),
        ({"experts": 1026}, {}, "1024 experts"),
        ({"tokens": (3, 0)}, {}, "T=0"),
        ({"tokens": (3, 257)}, {}, "T=257"),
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
        ((x, x), {}, "one matrix"),
        (x, {"align": 2}, "align"),
        (x, {"zero_fill": False}, "zero_fill"),
    ):
        found = uc.explain("moe_dispatch", tokens, *routing, **options, group=me.group)
        assert reason in found.declined["hccl.fused"]
    d = uc.moe_dispatch(x, *routing, max_tokens=max(map(len, arrays[0])), group=me.group)
    assert "bias" in uc.explain("moe_combine", d.x, d.handle, bias=x).declined["hccl.fused"]


@pytest.mark.parametrize("row", [[2, -1], [3, 3]])
def test_one_unused_slot_or_repeat_makes_all_ranks_fall_back(me, row):
    x, ids, weights, experts = layer(me, **PLAIN)
    with fused(1, 1):
        check_layer(me, x, ids, weights, experts, "expert")
        ids[1][-1] = row
        check_layer(me, x, ids, weights, experts, "expert")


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
    with fused(1, 0):
        x, ids, weights, experts = layer(me, **PLAIN | {"width": 64})
        ones = me.tensor(np.ones_like(x[me.rank]))
        d = uc.moe_dispatch(ones, me.mine(ids), me.mine(weights), experts, group=me.group)
        assert_combines(me, d, "float32", 64)
        assert_combines(me, d, "float16", 64)
        assert_combines(me, d, "bfloat16", 32)


def test_a_deterministic_group_keeps_its_own_sum(me):
    with fused(1, 0):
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
