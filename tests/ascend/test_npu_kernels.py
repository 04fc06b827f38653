"""The local steps on an NPU: the vendor's quantiser, and what Paddle's plugin does slowly."""

import numpy as np
import pytest
from stand_in.counting import fused_ops, torch_ops

import unicomm as uc
from unicomm._conformance import dense
from unicomm._conformance.layers import check
from unicomm._conformance.moe_layer import random_routing
from unicomm._conformance.moe_mlp import mlp, skewed_routing
from unicomm._registry.fallback_kernels import FrameworkKernels
from unicomm.plugin import framework_of


@pytest.mark.chip("950DT")
@pytest.mark.frameworks("torch")
@pytest.mark.sizes(1)
def test_the_950_quantises_with_the_vendors_kernel(me):
    for dtype, rounding, width, calls in (
        ("bfloat16", "floor", 96, 1),
        ("float16", "ceil", 64, 1),
        ("float32", "floor", 32, 1),
        ("float32", "ceil", 32, 0),
        ("bfloat16", "floor", 40, 0),
    ):
        x = (me.random([2, 3, width]) * np.exp2(me.rng.integers(-9, 9, (2, 3, 1)))).astype(dtype)
        x[0, 0] = 0
        with fused_ops(npu_dynamic_mx_quant=calls):
            found = uc.mxfp8_quantize(me.tensor(x), rounding=rounding)
        for tensor, expected in zip(found, dense.quantize(x, rounding), strict=True):
            me.assert_same(tensor, expected)

        x[0, 1, 3], x[1, 1, 5] = np.nan, np.inf
        tensor = me.tensor(x)
        framework = framework_of(tensor)
        usual = FrameworkKernels(framework, framework.device(tensor))
        usual.quantize(tensor, rounding == "ceil", *found)
        for part, expected in zip(uc.mxfp8_quantize(tensor, rounding=rounding), found, strict=True):
            me.assert_same(part, me.numpy(expected))


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
@pytest.mark.parametrize(("spares", "gemms"), [(0, 6), (1, 12)])
def test_the_moe_layer_uses_the_vendors_grouped_matmul(me, spares, gemms):
    routing = skewed_routing(me, [5, 4], 2, 4)
    layer = mlp(me, "bfloat16", routing, max_tokens=5, spare_experts=spares)
    with fused_ops(npu_grouped_matmul=gemms):
        check(me, layer, "bfloat16")
    x, weights, *matrices = (me.mine(parts, grad=True) for parts in layer.operands)
    ids, options = me.mine(routing[0]), {"max_tokens": 5, "spare_experts": spares}
    with torch_ops() as found:
        uc.moe_mlp(x, ids, weights, *matrices, **options, group=me.group).backward(x.detach())
    assert found["host reads"] == 0


@pytest.mark.frameworks("paddle")
@pytest.mark.sizes(1)
def test_the_stand_in_counts_what_paddles_plugin_does_slowly(me):
    from stand_in.paddle_kernels import slow_work

    paddle, x = me.kit.module, me.tensor(np.zeros((2, 3), np.int16))
    with slow_work() as found:
        paddle.concat([x, x])
        paddle.concat([x.astype("int32")] * 2)
        x[:, :2].copy_(x[:, 1:], False)
    assert found == {"concat of int16": 1, "single copies": 4}


@pytest.mark.frameworks("paddle")
@pytest.mark.sizes(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_paddle_neither_goes_through_the_host_nor_copies_singly(me, dtype):
    from stand_in import halves_paddle
    from stand_in.paddle_kernels import slow_work

    halves_paddle.install()
    on, x = {"group": me.group}, me.mine(me.each([2, 4, 256], dtype))
    weight, strided = me.mine(me.each([8, 256], dtype)), me.mine(me.each([4, 6], dtype), "stepped")
    heads, stats = me.mine(me.each([3, 2, 8], dtype)), me.tensor(np.ones((3, 2, 2), np.float32))
    routing = *map(me.mine, random_routing(me, (8, 8), 2, 4)), 4
    with slow_work() as found:
        uc.all_gather(strided, dim=1, **on)
        uc.reduce_scatter(x, op="avg", dim=1, **on)
        uc.all_to_all(x, split_dim=1, concat_dim=2, **on)
        uc.swap_batch_vocab(weight, **on)
        uc.all_gather_matmul(x, weight, trans_b=True, **on)
        uc.all_reduce(x, quant="mxfp8", **on)
        uc.all_reduce(x, quant="fp8", **on)
        for quant in (None, "mxfp8", "fp8"):
            d = uc.moe_dispatch(weight, *routing, quant=quant, max_tokens=8, **on)
        d = uc.moe_dispatch(weight, *routing, **on)
        uc.moe_combine(d.x, d.handle, weights=d.topk_weights)
        uc.helix_merge(heads, stats, **on)
        uc.all_reduce_rmsnorm(x, x, weight[0], **on)
    assert not found, found
