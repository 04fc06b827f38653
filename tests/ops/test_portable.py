"""The forms that devices use, run on the CPU: a backend that only moves contiguous bytes, and MoE
routes padded to `max_tokens`. They must pass the same tests as the fast paths."""

import pytest

import test_all_to_all
import test_attention
import test_collectives
import test_gradients
import test_limits
import test_moe
import test_mxfp8
import test_norm
from device_forms import like_a_device
from unicomm._conformance.cases.moe import PLACEMENTS
from unicomm._conformance.layers import LAYERS

pytestmark = [pytest.mark.cpu_only, pytest.mark.one_host]


def test_reductions_and_gathers(me):
    with like_a_device(me) as me:
        test_collectives.test_all_reduce_at_every_size(me, "bfloat16")
        test_collectives.test_reductions_of_floats(me, "avg")
        test_collectives.test_reductions_of_integers_wrap(me, "min")
        test_collectives.test_layouts_may_differ_between_ranks(me)
        test_collectives.test_in_place(me)
        test_collectives.test_scalars(me)
        test_collectives.test_messages_of_many_slots(me, 1)
        for dim in (0, 1, -1):
            test_collectives.test_gather_and_scatter_along_any_dim(me, dim)


@pytest.mark.sizes(2)
def test_edge_cases(me):
    with like_a_device(me) as me:
        test_collectives.test_empty_input(me)
        test_collectives.test_moving_keeps_the_bits_of_every_dtype(me)
        test_attention.test_helix_merge_of_nothing(me)
        test_norm.test_zeros_and_nothing(me)
        test_limits.test_as_many_dimensions_as_the_framework_has(me)


def test_exchanges(me):
    with like_a_device(me) as me:
        test_all_to_all.test_every_pair_of_dims(me)
        test_all_to_all.test_every_size(me)
        test_all_to_all.test_uneven(me, 1, 3)
        test_all_to_all.test_uneven_across_two_dims(me)
        test_all_to_all.test_several_tensors_of_mixed_dtypes(me, tuple)
        test_attention.test_helix_all_to_all(me)
        test_norm.test_against_the_formula(me, "bfloat16")
        test_mxfp8.test_all_gather(me)
        test_mxfp8.test_quantized_reduce_scatter(me, "float32", "sum")


@pytest.mark.parametrize("bytes_only", [True, False])
@pytest.mark.parametrize("layout", ["expert", "rank"])
def test_moe_layer(me, layout, bytes_only):
    with like_a_device(me, bytes_only) as me:
        for max_tokens in (None, 11):
            for quant in (None, "mxfp8"):
                test_moe.test_layer(me, layout, max_tokens, quant)
        if me.size == 2:
            for max_tokens in (None, 3):
                test_moe.test_empty_dimensions(me, layout, max_tokens)
            test_moe.test_unused_slots_and_a_repeated_expert(me, 4)
        if me.size == 3:
            test_moe.test_many_experts_and_slots(me, layout)


@pytest.mark.parametrize("bytes_only", [True, False])
@pytest.mark.sizes(3)
def test_moe_options(me, bytes_only):
    with like_a_device(me, bytes_only) as me:
        for placement in PLACEMENTS:
            test_moe.test_payloads_bias_and_out(me, placement)
        test_moe.test_quantised_tokens(me)
        test_moe.test_padded_and_aligned_layouts_of_nothing(me)
        test_moe.test_bias_is_added_before_the_rounding(me)


@pytest.mark.parametrize("bytes_only", [True, False])
@pytest.mark.frameworks("torch", "paddle", "mixed")
@pytest.mark.sizes(1, 3)
def test_backward_passes(me, bytes_only):
    with like_a_device(me, bytes_only) as me:
        for name in LAYERS:
            test_gradients.test_every_op(me, name)
        for placement in PLACEMENTS:
            test_gradients.test_moe_options(me, placement)
