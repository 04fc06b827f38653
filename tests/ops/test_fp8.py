"""The cases of FP8, and its bits against gfloat."""

import pickle

import numpy as np
import pytest

import dense
import unicomm as uc
from contract import as_tests
from dense import wide
from tensors import FLOATS
from unicomm._conformance import cases

globals().update(as_tests(cases.fp8))


def awkward_blocks(rng, dtype):
    """Scales from below the least to the largest, zeros, and ties under scales of both kinds."""
    exponents = np.arange(-26, 13, 3) if dtype == "float16" else np.arange(-145, 126, 10)
    blocks = np.ldexp(rng.standard_normal((len(exponents), 128)), exponents[:, None])
    codes = wide(np.arange(127, dtype=np.uint8).view("float8_e4m3fn"))
    ties = np.append((codes[1:] + codes[:-1]) / 2, [448, -0.0]) * rng.choice([-1, 1], 128)
    # Multiplying by the reciprocal of such a scale would miss some of the ties.
    scaled_ties = ties * np.array([1, 3, 7, 41, 47, 55, 61, 0.3])[:, None]
    edges = rng.standard_normal((3, 128))
    edges[:, 7] = np.nextafter(np.float32(448), np.inf), -450, 447
    return np.concatenate([blocks, scaled_ties, edges, np.zeros((1, 128))]).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.sizes(1)
def test_quantize_against_gfloat(me, dtype):
    import gfloat
    from gfloat.formats import format_info_ocp_e4m3 as e4m3

    x = awkward_blocks(me.rng, dtype)
    exact = np.maximum(np.abs(np.float32(x)).max(1, keepdims=True), np.float32(1e-4)) / 448
    fraction, exponent = np.frexp(exact)
    powers = np.float32(np.ldexp(1.0, exponent - (fraction == 0.5)))
    for power_of_two, scales in ((False, exact), (True, powers)):
        rounded = gfloat.round_ndarray(e4m3, wide(np.float32(x) / scales), sat=True)
        data = np.uint8(gfloat.encode_ndarray(e4m3, rounded))
        q = uc.fp8_quantize(me.tensor(x), power_of_two=power_of_two)
        for found, reference, expected in zip(
            q, dense.quantize_fp8(x, power_of_two), (data, scales), strict=True
        ):
            me.assert_same(found, expected)
            np.testing.assert_array_equal(reference, expected, strict=True)
        me.assert_same(uc.fp8_dequantize(q), np.float32(rounded) * scales)
        # The bounds of docs/formats.md
        error = np.abs(rounded * scales - wide(x))
        assert (error <= wide(exact) * 448 / (16 if power_of_two else 27.9)).all()


@pytest.mark.sizes(2)
@pytest.mark.frameworks("torch")
def test_autocast_leaves_the_scales_alone(me):
    import torch

    a, b = me.each([2, 130]), me.each([3, 130])
    operands = [me.quantized(parts[me.rank], "fp8") for parts in (a, b)]
    with torch.autocast(me.device, torch.bfloat16):
        found = uc.all_gather_matmul(*operands, trans_b=True, out_dtype="float32", group=me.group)
    left, right = (wide(dense.through("fp8", x)) for x in (np.concatenate(a), b[me.rank]))
    me.assert_close(found, left @ right.T)


@pytest.mark.sizes(2)
def test_all_to_all_keeps_each_block_with_its_scale(me):
    parts = me.each([2, 256])
    found = uc.all_to_all(me.quantized(parts[me.rank], "fp8"), split_dim=1, group=me.group)
    expected = np.split(dense.through("fp8", np.concatenate(parts)), 2, 1)[me.rank]
    me.assert_close(uc.fp8_dequantize(uc.FP8(*found)), expected)
    ragged = me.quantized(me.random([2, 130]), "fp8")  # its two scales could be split too
    for dims in ({"split_dim": 1}, {"concat_dim": -1}):
        with pytest.raises(ValueError, match="along the last dim cut through blocks of 128"):
            uc.all_to_all(ragged, **dims, group=me.group)


@pytest.mark.sizes(1)
def test_pickling_a_handle_says_what_to_store(me):
    x, ids = me.tensor(np.ones((1, 2), "f4")), me.tensor(np.zeros((1, 1), "i8"))
    d = uc.moe_dispatch(x, ids, x[:, :1], 1, quant="fp8", group=me.group)
    with pytest.raises(TypeError, match=r"cannot be pickled.*_replace\(handle=None\)"):
        pickle.dumps(d)


@pytest.mark.sizes(1)
def test_scales_that_fit_no_block_get_the_shapes_that_do(me):
    data, scales = me.tensor(np.zeros((200, 300), np.uint8)), me.tensor(np.ones((2, 3), "f4"))
    x, options = me.tensor(np.ones((1, 300), "f4")), {"trans_b": True, "group": me.group}
    listed = r"\[200, 3\] for each 128 .*\[200, 1\] for each row, or \[1\] for the tensor"
    with pytest.raises(ValueError, match=rf"b.scales .*{listed}, or \[2, 3\] .* tile, not \[2, 2"):
        uc.all_gather_matmul(x, uc.FP8(data, scales[:, :2]), **options)
    with pytest.raises(ValueError, match=rf"a.scales .*{listed}, not \[2, 3\]"):
        uc.matmul_reduce_scatter(uc.FP8(data, scales), x, **options)


@pytest.mark.sizes(2)
@pytest.mark.frameworks("torch", "paddle")
def test_the_gradient_through_a_weight_with_tile_scales(me):
    codes, scales = me.random([130, 140]).astype("float8_e4m3fn"), np.float32([[1, 2], [4, 8]])
    weight = wide(codes) * scales.repeat(128, 0).repeat(128, 1)[:130, :140]
    b = uc.FP8(me.tensor(codes.view(np.uint8)), me.tensor(scales))
    for op, ranks in ((uc.all_gather_matmul, 2), (uc.matmul_reduce_scatter, 1)):
        a = me.mine(me.each([2, 140]), grad=True)
        op(a, b, trans_b=True, out_dtype="float32", group=me.group).sum().backward()
        me.assert_close(a.grad, np.tile(ranks * weight.sum(0), (2, 1)))


def test_a_pickle_names_only_the_public_class():
    stored = b"cunicomm\nFP8\n"
    assert pickle.dumps(uc.FP8, protocol=0).startswith(stored)
    q = pickle.loads(pickle.dumps(uc.FP8([1], [2.0])))
    assert (type(q), q) == (uc.FP8, ([1], [2.0]))
