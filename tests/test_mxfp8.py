"""MXFP8 bit for bit against gfloat, and the ops that move it."""

import numpy as np
import pytest

import dense
import unicomm as uc
from dense import through_mxfp8, wide
from tensors import FLOATS, LAYOUTS


def awkward_blocks(rng, dtype):
    """Every scale that the dtype reaches, zeros, ties, and maxima on each side of clipping."""
    low, high = (-26, 13) if dtype == "float16" else (-150, 125)
    blocks = np.ldexp(rng.standard_normal((high - low, 32)), np.arange(low, high)[:, None])
    codes = wide(np.arange(127, dtype=np.uint8).view("float8_e4m3fn"))
    ties = np.resize((codes[1:] + codes[:-1]) / 2, (5, 32)) * rng.choice([-1, 1], (5, 32))
    ties[:, 0] = 256
    edges = rng.standard_normal((6, 32))
    edges[:, 7] = 448, np.nextafter(np.float32(448), np.inf), 450, -510, 512, 255
    return np.concatenate([blocks, ties, edges, np.zeros((1, 32)), -np.zeros((1, 32))]).astype(
        dtype
    )


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("rounding", ["floor", "ceil"])
@pytest.mark.sizes(1)
def test_quantize_against_gfloat(me, dtype, rounding):
    import gfloat
    from gfloat.formats import format_info_mxfp8_e4m3 as mx

    x, rows = awkward_blocks(me.rng, dtype), []
    for block in wide(x):
        scale = float(gfloat.compute_scale_amax(mx.etype.emax, block))
        if rounding == "ceil" and np.abs(block).max() / scale > mx.etype.max:
            scale *= 2
        rows.append(list(gfloat.encode_block(mx, scale, block / scale)))
    scales, data = np.split(np.uint8(rows), [1], 1)
    values = np.array([list(gfloat.decode_block(mx, row)) for row in rows])

    q = uc.mxfp8_quantize(me.tensor(x), rounding=rounding)
    me.assert_same(q.scales, scales)
    me.assert_same(q.data, data)
    me.assert_same(uc.mxfp8_dequantize(q), np.float32(values))
    np.testing.assert_array_equal(np.hstack(dense.quantize(x, rounding)), np.hstack([data, scales]))
    np.testing.assert_array_equal(dense.dequantize(data, scales), values)


@pytest.mark.sizes(1)
def test_shapes_and_layouts(me):
    for index, shape in enumerate(([1], [3, 31], [2, 3, 33], [300, 1000], [0, 32], [4, 0])):
        x = me.random(shape, "bfloat16")
        expected = dense.quantize(x)
        for found, part in zip(
            uc.mxfp8_quantize(me.tensor(x, LAYOUTS[index % 4])), expected, strict=True
        ):
            me.assert_same(found, part)
        q = uc.MXFP8(*(me.tensor(part, LAYOUTS[index % 4]) for part in expected))
        me.assert_same(uc.mxfp8_dequantize(q), through_mxfp8(x))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.sizes(1)
def test_dequantize_every_code_at_every_scale(me, dtype):
    codes = np.uint8([code for code in range(256) if code & 0x7F != 0x7F])
    data, scales = np.tile(codes, (255, 1)), np.arange(255, dtype=np.uint8)[:, None].repeat(8, 1)
    with np.errstate(over="ignore"):
        expected = dense.dequantize(data, scales).astype(np.float32).astype(dtype)
    q = uc.MXFP8(me.tensor(data), me.tensor(scales))
    me.assert_same(uc.mxfp8_dequantize(q, me.kit.dtype(dtype)), expected)


@pytest.mark.sizes(1)
def test_a_block_with_nan_or_infinity_becomes_nan(me):
    x = np.ones((3, 64), np.float32)
    x[:, 5] = np.nan, np.inf, -np.inf
    q = uc.mxfp8_quantize(me.tensor(x))
    me.assert_same(q.scales, np.uint8([[255, 119]] * 3))
    x[:, :32] = np.nan
    np.testing.assert_array_equal(me.numpy(uc.mxfp8_dequantize(q)), x)


def quantized(me, x):
    return uc.MXFP8(*map(me.tensor, dense.quantize(x)))


def test_all_gather(me):
    for dim, sizes in ((0, dense.uneven(me.size)), (1, [64, 0, 32, 7][-me.size :])):
        parts = [me.random((n, 45) if dim == 0 else (3, n)) for n in sizes]
        found = uc.all_gather(quantized(me, parts[me.rank]), dim=dim, sizes=sizes, group=me.group)
        assert type(found) is uc.MXFP8
        for tensor, part in zip(found, dense.quantize(np.concatenate(parts, dim)), strict=True):
            me.assert_same(tensor, part)


@pytest.mark.parametrize("which", ["a", "b", "ab"])
def test_matmuls(me, which):
    def operand(name, parts):
        if name in which:
            return quantized(me, parts[me.rank]), [wide(through_mxfp8(part)) for part in parts]
        return me.mine(parts), [*map(wide, parts)]

    a, lefts = operand("a", me.each([me.size, 2, 70], "bfloat16"))
    b, rights = operand("b", me.each([5, 70], "bfloat16"))
    y, gathered = uc.all_gather_matmul(a, b, trans_b=True, return_gathered=True, group=me.group)
    me.assert_close(y, np.concatenate(lefts) @ rights[me.rank].T, "bfloat16")
    gathered = uc.mxfp8_dequantize(gathered, "bfloat16") if "a" in which else gathered
    me.assert_same(gathered, np.concatenate(lefts).astype("bfloat16"))
    y = uc.matmul_reduce_scatter(a, b, trans_b=True, out_dtype="float32", group=me.group)
    total = sum(left @ right.T for left, right in zip(lefts, rights, strict=True))
    me.assert_close(y, total[me.rank, None])


@pytest.mark.parametrize(("dtype", "op"), [("float32", "sum"), ("bfloat16", "avg")])
def test_quantized_reduce_scatter(me, dtype, op):
    ragged, blocks = dense.uneven(me.size), [64, 0, 32, 7][-me.size :]
    for dim, sizes, other in (
        (0, ragged, 45),
        (1, ragged, 3),
        (1, blocks, 3),
        (0, [9] * me.size, 0),
    ):
        parts = me.each((sum(sizes), other) if dim == 0 else (other, sum(sizes)), dtype)
        options = {"dim": dim, "sizes": sizes, "op": op, "quant": "mxfp8"}
        wire = [through_mxfp8(dense.cut(part, sizes, dim)[me.rank]) for part in parts]
        found = uc.reduce_scatter(me.mine(parts), **options, group=me.group)
        me.assert_same(found, dense.reduce(wire, op).astype(dtype))


@pytest.mark.parametrize(("dtype", "op"), [("float32", "avg"), ("float16", "sum")])
def test_quantized_all_reduce(me, dtype, op):
    for shape in ([], [0], [7, 15], [600_001]):
        parts = me.each(shape, dtype)
        total = dense.reduce([through_mxfp8(part.ravel()) for part in parts], op)
        x, expected = me.mine(parts), through_mxfp8(total).astype(dtype).reshape(shape)
        me.assert_same(uc.all_reduce(x, op=op, quant="mxfp8", group=me.group), expected)
    x = me.mine(parts)[7, ...]  # a 0-d view into a larger tensor
    uc.all_reduce(x, op=op, quant="mxfp8", out=x, group=me.group)
    total = dense.reduce([through_mxfp8(part[7:8]) for part in parts], op)
    me.assert_same(x, through_mxfp8(total).astype(dtype)[0])
