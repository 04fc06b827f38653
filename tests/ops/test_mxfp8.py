"""The cases of MXFP8, and its bits against gfloat."""

import numpy as np
import pytest

import dense
import unicomm as uc
from contract import as_tests
from dense import wide
from tensors import FLOATS
from unicomm._conformance import cases

globals().update(as_tests(cases.mxfp8))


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
