"""The fused matmuls' quick ways: repeated calls, and the GEMM that takes FP8."""

import sys
from unittest import mock

import numpy as np
import pytest

import unicomm as uc
from unicomm._conformance import cases
from unicomm._conformance.cases.matmul import products

pytestmark = [pytest.mark.sizes(2), pytest.mark.frameworks("torch")]


def python_calls(function, *args, **options):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        return function(*args, **options), names
    finally:
        sys.setprofile(None)


@pytest.mark.cpu_only
@pytest.mark.one_host
def test_a_repeated_call_goes_straight_to_its_runner(me):
    import torch

    for shape in ([2, 8], [2, 3, 8]):
        for repeat in range(4):
            a, b, bias = me.each(shape), me.each([8, 5]), me.random([5])
            weight = torch.nn.Parameter(me.tensor(b[me.rank].T), requires_grad=False)
            options = {"bias": me.tensor(bias), "trans_b": True, "group": me.group}
            for op, expected in products(me, a, b, bias):
                found, calls = python_calls(op, me.mine(a), weight, **options)
                me.assert_close(found, expected)
                assert repeat < 2 or (len(calls) <= 15 and "bind" not in calls), calls


@pytest.mark.parametrize("has_biases", [False, True])
def test_a_repeated_call_with_several_weights(me, has_biases):
    for repeat in range(4):
        a, weights, biases = me.each([2, 8]), [me.each([8, 5]) for _ in range(2)], me.random([2, 5])
        given = tuple(me.mine(b, grad=repeat == 3) for b in weights)
        options = {"bias": tuple(map(me.tensor, biases)) if has_biases else None, "group": me.group}
        found, calls = python_calls(uc.all_gather_matmul, me.mine(a), given, **options)
        for product, b, bias in zip(found, weights, biases, strict=True):
            me.assert_close(product, np.concatenate(a) @ b[me.rank] + bias * has_biases)
            assert product.requires_grad == (repeat == 3)
        assert repeat < 2 or has_biases or "bind" not in calls, calls


def test_a_repeated_call_still_follows_autocast_and_autograd(me):
    import torch

    a, b = me.each([2, 8]), me.each([8, 6])
    for op, expected in products(me, a, b):
        for dtype in ("bfloat16", "float32", "bfloat16"):
            with torch.autocast(me.device, torch.bfloat16, enabled=dtype == "bfloat16"):
                for _ in range(3):
                    me.assert_close(op(me.mine(a), me.mine(b), group=me.group), expected, dtype)
        assert op(me.mine(a), me.mine(b, grad=True), group=me.group).requires_grad


def test_a_repeated_call_under_autocast_casts_on_the_way_to_its_runner(me):
    import torch

    a, b, factors = me.each([2, 9]), me.each([9, 7]), me.each([4, 7])
    # The first mode is the one that the quick way learns.
    for repeat, dtype in enumerate([*["bfloat16"] * 4, "float16", "float32", "bfloat16"]):
        x, weight = me.mine(a, grad=True), torch.nn.Parameter(me.mine(b))
        with torch.autocast(me.device, getattr(torch, dtype), enabled=dtype != "float32"):
            (found, _), calls = python_calls(uc.all_gather_matmul, x, (weight,) * 2, group=me.group)
        assert ("bind" in calls) == (dtype != "bfloat16") or repeat < 2, (repeat, calls)
        me.assert_close(found, np.concatenate(a) @ b[me.rank], dtype)
        (found * me.mine(factors)).sum().backward()
        exact = np.concatenate(a).T @ factors[me.rank]
        assert weight.grad.dtype == x.grad.dtype == torch.float32
        me.assert_close(weight.grad.to(found.dtype), exact, dtype)


@pytest.mark.cpu_only
def test_operands_that_only_autocast_made_alike_are_refused_at_start(me):
    import torch

    a, b = me.mine(me.each([2, 5])).bfloat16(), me.mine(me.each([5, 3]))
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(4):
            uc.all_gather_matmul(a, b, group=me.group)
    with pytest.raises(TypeError, match="bfloat16"):
        uc.start(uc.all_gather_matmul, a, b, group=me.group)


def test_autocast_casts_a_weight_once_beside_a_quantised_operand(me):
    import torch

    x, b = uc.fp8_quantize(me.mine(me.each([2, 128]))), me.each([128, 6])
    expected = me.numpy(uc.all_gather(uc.fp8_dequantize(x), group=me.group)) @ b[me.rank]
    for _ in range(4):
        with torch.autocast(me.device, torch.bfloat16):
            found, calls = python_calls(uc.all_gather_matmul, x, me.mine(b), group=me.group)
        assert calls.count("_autocast") == 3, calls
        me.assert_close(found, expected, "bfloat16", scale=10)


def scaled_mm(a, b, a_scales, b_scales, out_dtype, out):
    """`torch._scaled_mm` with 1 x 128 blocks, and what torch and cuBLAS require of it on Hopper."""
    import torch

    (m, k), n = a.shape, b.shape[1]
    assert (a.dtype, b.dtype, out_dtype) == (torch.float8_e4m3fn, a.dtype, out.dtype)
    assert (m % 4, n % 16, k % 16) == (0, 0, 0)
    assert (a.stride(), b.stride(), out.shape, out.stride()) == ((k, 1), (1, k), (m, n), (n, 1))
    for scales, rows in ((a_scales, m), (b_scales.t(), n)):
        assert (scales.shape, scales.stride()) == ((rows, k // 128), (1, rows))
    assert not any(t.data_ptr() % 16 for t in (a, b, a_scales, b_scales, out))
    left = a.float() * a_scales.repeat_interleave(128, 1)
    out.copy_(left @ (b.float() * b_scales.repeat_interleave(128, 0)))


@pytest.mark.cpu_only
def test_the_fp8_gemm_gets_only_what_it_takes(me):
    with (
        mock.patch("unicomm_torch._fp8_gemm._has_block_scales", return_value=True),
        mock.patch("torch._scaled_mm", side_effect=scaled_mm) as gemm,
        me.group.split(0) as group,  # its plans are made under the patches, and go with it
        mock.patch.object(type(me), "group", group),
    ):
        for rows, inner in ((16, 128), (3, 128), (3, 384)):
            cases.fp8.matmuls_that_fit_an_fp8_gemm(me, rows, inner)
        assert gemm.call_count == 6
        for n, k, dtype in ((16, 128, "float32"), (8, 128, "bfloat16"), (16, 144, "bfloat16")):
            a, b = (me.quantized(np.ones((rows, k), np.float32), "fp8") for rows in (16, n))
            found = uc.all_gather_matmul(a, b, trans_b=True, out_dtype=dtype, group=group)
            me.assert_close(found, np.full((32, n), k), dtype)
        assert gemm.call_count == 6
