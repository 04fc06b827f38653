"""The vendor's fused matmuls: which calls reach them, and that the results are the usual ones."""

import logging
import time
from unittest import mock

import numpy as np
import pytest
from stand_in.counting import fused_ops, host_meetings, torch_ops, variables

import unicomm as uc
from unicomm._conformance import dense
from unicomm._conformance.cases import model_shapes
from unicomm._conformance.cases.matmul import products

# On A2 one group of a process has these ops, so each test closes its groups.
pytestmark = [pytest.mark.fails_group, pytest.mark.sizes(2), pytest.mark.frameworks("torch")]
in_each = pytest.mark.frameworks("torch", "paddle")
OPS = {
    "torch": ("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base"),
    "paddle": ("fused_allgather_mm", "fused_mm_reduce_scatter"),
}
CHIPS = [pytest.param(name, marks=pytest.mark.chip(name)) for name in ("A3", "950DT")]


def fused(me, gathers, scatters):
    return fused_ops(**dict(zip(OPS[me.framework], (gathers, scatters), strict=True)))


def declined(op, *operands, **options):
    return uc.explain(op.__name__, *operands, **options).declined["hccl.fused"]


def logged_reasons():
    from unicomm_ascend import _fused

    _fused.note_fallback.cache_clear()
    return mock.patch.object(logging.getLogger("unicomm"), "info")


def check_plain(me, group=None, k=256, dtype="bfloat16"):
    a, b = me.each([me.size, k], dtype), me.each([k, 8], dtype)
    for op, expected in products(me, a, b):
        me.assert_close(op(me.mine(a), me.mine(b), group=group or me.group), expected, dtype)


@in_each
@pytest.mark.sizes(2, 4)
def test_a_bias_and_a_strided_input_of_four_dims(me):
    with fused(me, 2, 2):
        model_shapes.matmuls(me, "bfloat16")
        model_shapes.matmuls(me, "float16")


@in_each
@pytest.mark.parametrize("layout", ["dense", "transposed", "stepped"])
def test_transposed_operands(me, layout):
    with fused(me, 4, 4):
        model_shapes.transposed_matmuls(me, layout)


@in_each
@pytest.mark.parametrize("scatter", [False, True])
def test_each_op_is_the_backward_of_the_other(me, scatter):
    with fused(me, 1, 1):
        model_shapes.matmul_gradients(me, scatter)


@in_each
def test_the_gathered_operand(me):
    a, b = me.each([2, 3, 256], "float16"), me.mine(me.each([256, 8], "float16"))
    with fused(me, 1, 0):
        _, gathered = uc.all_gather_matmul(me.mine(a), b, return_gathered=True, group=me.group)
    me.assert_same(gathered, np.concatenate(a))


@in_each
def test_the_first_of_several_weights_and_their_joined_gradient(me):
    a, weights = me.each([2, 256], "float16"), [me.each([256, n], "float16") for n in (253, 3)]
    with fused(me, 1, 1):
        x = me.mine(a, grad=True)
        found = uc.all_gather_matmul(x, [*map(me.mine, weights)], group=me.group)
        ones = [me.tensor(np.ones(tuple(y.shape), "float16")) for y in found]
        me.kit.module.autograd.backward([*found], ones)
    for y, b in zip(found, weights, strict=True):
        me.assert_close(y, np.concatenate(a).astype(float) @ b[me.rank], "float16")
    row = sum(part.astype(float).sum(1) for b in weights for part in b)
    me.assert_close(x.grad, np.tile(row, (2, 1)), "float16")


@pytest.mark.parametrize("chip", CHIPS)
def test_later_generations(me, chip):
    with fused(me, 2, 2):
        model_shapes.matmuls(me, "bfloat16")
        with me.group.split(0) as second:
            check_plain(me, second)


@pytest.mark.chip("950DT")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_mxfp8_on_the_950(me, dtype):
    with fused_ops(npu_all_gather_quant_mm=2, npu_quant_mm_reduce_scatter=1):
        model_shapes.mxfp8_matmuls(me, dtype)


@pytest.mark.chip("950DT")
def test_what_the_mxfp8_ops_decline(me):
    for k, plain, reason in ((288, False, "no multiple of 64"), (256, True, "only one operand")):
        a, b = ([*map(dense.through_mxfp8, me.each([rows, k]))] for rows in (2, 8))
        left, right = (me.quantized(x[me.rank]) for x in (a, b))
        operands = me.kit.cast(me.mine(a), "bfloat16") if plain else left, right
        for op, expected in products(me, a, [part.T for part in b]):
            assert reason in declined(op, *operands, trans_b=True, group=me.group)
            with fused_ops():
                me.assert_close(op(*operands, trans_b=True, group=me.group), expected, "bfloat16")


def test_trans_a_on_3d_operands_is_left_to_the_portable_form(me):
    a, b = me.each([256, 2], "bfloat16"), me.each([256, 8], "bfloat16")
    operands = [me.mine(parts).reshape([128, 2, -1]) for parts in (a, b)]
    for op, expected in products(me, [part.T for part in a], b):
        assert "token_major=True" in declined(op, *operands, trans_a=True, group=me.group)
        with fused_ops():
            me.assert_close(op(*operands, trans_a=True, group=me.group), expected, "bfloat16")


@pytest.mark.chip("950DT")
def test_fp8_does_not_pass_for_mxfp8(me):
    a, b = (me.each([rows, 256]) for rows in (2, 8))
    for quants in (("fp8", "fp8"), ("mxfp8", "fp8")):
        operands = [me.quantized(x[me.rank], q) for q, x in zip(quants, (a, b), strict=True)]
        lefts = [dense.through(quants[0], part) for part in a]
        for op, expected in products(me, lefts, [dense.through("fp8", part).T for part in b]):
            options = {"trans_b": True, "out_dtype": "float32", "group": me.group}
            assert declined(op, *operands, **options) == "it does not take format='FP8'"
            with fused_ops():
                me.assert_close(op(*operands, **options), expected)


def test_mxfp8_before_the_950(me):
    with fused_ops():
        model_shapes.mxfp8_matmuls(me, "bfloat16")


@pytest.mark.parametrize(
    ("k", "dtype", "out_dtype", "reason"),
    [
        (255, "bfloat16", "bfloat16", "K=255 is outside 256 to 65534"),
        (65535, "bfloat16", "bfloat16", "K=65535 is outside 256 to 65534"),
        (256, "float32", "float32", "does not move float32"),
        (256, "bfloat16", "float32", "float32"),
        (256, "float16", "bfloat16", "only the operands' float16"),
    ],
)
def test_a_declined_call_has_a_reason_and_the_usual_result(me, k, dtype, out_dtype, reason):
    a, b = me.each([2, k], dtype), me.each([k, 2], dtype)
    operands, options = (me.mine(a), me.mine(b)), {"out_dtype": out_dtype, "group": me.group}
    for op, expected in products(me, a, b):
        assert reason in declined(op, *operands, **options)
        with fused_ops():
            me.assert_close(op(*operands, **options), expected, out_dtype)


@pytest.mark.sizes(1, 3)
def test_other_group_sizes(me):
    a, b = (me.tensor(me.random(shape, "float16")) for shape in ([3, 256], [256, 2]))
    reason = declined(uc.all_gather_matmul, a, b, group=me.group)
    assert reason == f"on A2 it takes 2, 4 or 8 ranks, not {me.size}"
    with fused_ops():
        check_plain(me)


def test_a_deterministic_group_keeps_its_own_sum(me):
    with fused(me, 1, 0):
        check_plain(me, me.exact)


def test_a_sequence_that_does_not_divide_is_refused_before_anything_is_sent(me):
    a, b = (me.tensor(me.random(shape, "float16")) for shape in ([3, 2, 256], [256, 2]))
    with fused_ops(), pytest.raises(ValueError, match="matmul_reduce_scatter"):
        uc.matmul_reduce_scatter(a, b, group=me.group)
    with fused(me, 1, 1):
        check_plain(me)


@pytest.mark.parametrize("other", [0, 100, 512])
def test_ranks_that_differ_in_the_local_dimension_all_fall_back(me, other):
    with fused(me, 1, 1):
        check_plain(me)  # rank 0 reuses these plans, and must still learn of the difference
    a = me.each([2, 256], "bfloat16")
    b = [me.random([256, n], "bfloat16") for n in (8, other)]
    with fused_ops():
        found = uc.all_gather_matmul(me.mine(a), me.mine(b), group=me.group)
        me.assert_close(found, dense.wide(np.concatenate(a)) @ dense.wide(b[me.rank]), "bfloat16")
        a = [me.random([2, k], "bfloat16") for k in (256, other)]
        b = [me.random([k, 8], "bfloat16") for k in (256, other)]
        total = sum(dense.wide(left) @ dense.wide(right) for left, right in zip(a, b, strict=True))
        found = uc.matmul_reduce_scatter(me.mine(a), me.mine(b), group=me.group)
        me.assert_close(found, total[me.rank, None], "bfloat16")


@pytest.mark.parametrize("setting", ["1", "0"])
def test_a_repeated_call_waits_for_no_peer_and_copies_nothing(me, setting):
    with variables(UNICOMM_ASCEND_FUSED=setting):
        for _ in range(2):
            check_plain(me)
        a, b = me.each([4, 3, 256], "bfloat16"), me.each([256, 8], "bfloat16")
        operands = me.mine(a), me.mine(b)
        for op, expected in products(me, a, b):
            with host_meetings() as meetings, torch_ops() as counts:
                found = op(*operands, group=me.group)
            assert (meetings.call_count, counts["ops"]) == (0, 1)
            me.assert_close(found, expected, "bfloat16")


def test_a_result_can_be_changed_in_place(me):
    a, b = (me.mine(me.each(shape, "bfloat16"), grad=True) for shape in ([2, 3, 256], [256, 8]))
    with fused(me, 1, 0):
        uc.all_gather_matmul(a, b, group=me.group).mul_(0).sum().backward()
    assert not b.grad.any()


def test_ranks_that_differ_only_after_they_have_agreed_are_told(me):
    for _ in range(2):
        check_plain(me)
    a, b = (me.tensor(me.random(shape, "bfloat16")) for shape in ([2, 256], [256, 8 + me.rank]))
    told = pytest.raises(uc.MismatchError, match="need UNICOMM_ASCEND_FUSED=0")
    if me.rank == 0:  # the later of the two finds it before it launches anything
        while me.group._owner.monitor.history.calls(1) < me.group._owner.monitor.calls + 2:
            time.sleep(0.001)
    with fused_ops(), told:
        uc.all_gather_matmul(a, b, group=me.group)


def test_ranks_that_have_differed_once_go_on_voting(me):
    a = me.each([2, 256], "bfloat16")
    with fused(me, 3, 0):
        for widths in ((8, 9), (8, 8), (8, 8), (8, 8), (8, 9)):
            b = [me.random([256, n], "bfloat16") for n in widths]
            expected = dense.wide(np.concatenate(a)) @ dense.wide(b[me.rank])
            found = uc.all_gather_matmul(me.mine(a), me.mine(b), group=me.group)
            me.assert_close(found, expected, "bfloat16")


def test_a_tiled_weight_falls_back(me):
    from stand_in.fused_torch import empty_tiled

    a, b = me.each([2, 256], "float16"), me.each([256, 16], "float16")
    weight = empty_tiled(256, 16)
    weight.copy_(me.mine(b))
    with logged_reasons() as log, fused_ops():
        for op, expected in products(me, a, b):
            me.assert_close(op(me.mine(a), weight, group=me.group), expected, "float16")
    assert "FRACTAL_NZ" in str(log.call_args)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({}, None),
        ({"STAND_IN_LINKS": "2"}, "no HCCS link joins NPUs 0 and 1"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "0,1"}, "differ in ASCEND_RT_VISIBLE_DEVICES"),
    ],
)
def test_a2_needs_a_full_mesh(me, setting, reason):
    a, b = me.each([2, 256], "bfloat16"), me.each([256, 8], "bfloat16")
    operands = [me.mine(parts).to(f"npu:{me.rank}") for parts in (a, b)]
    (op, expected), _ = products(me, a, b)
    settings, device = variables(**{} if me.rank else setting), me.kit.module.npu.device(me.rank)
    with settings, device, logged_reasons() as log, fused(me, reason is None, 0):
        found = op(*operands, group=me.group).cpu()
    me.assert_close(found.to("npu:0"), expected, "bfloat16")
    assert reason is None or reason in str(log.call_args)


def test_an_old_cann_falls_back(me):
    a, b = (me.tensor(me.random(shape, "float16")) for shape in ([2, 256], [256, 2]))
    with variables(STAND_IN_CANN="8.3.RC1"), fused_ops():
        reason = declined(uc.all_gather_matmul, a, b, group=me.group)
        assert reason == "it needs CANN 8.5 or later, not 8.3"
        check_plain(me)


@pytest.mark.frameworks("mixed")
def test_a_group_of_torch_and_paddle_falls_back(me):
    with fused_ops():
        check_plain(me)


def test_one_rank_can_turn_the_ops_off(me):
    with variables(UNICOMM_ASCEND_FUSED=str(me.rank)), fused_ops():
        check_plain(me)


def test_on_a2_one_open_group_has_the_ops(me):
    with me.group.split(0) as first, fused(me, 1, 1):
        check_plain(me, first)
        check_plain(me)
    with fused(me, 1, 1):
        check_plain(me)
