"""The CPU kernels under each instruction set that this CPU runs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dense
import test_attention
import test_fp8
import test_moe
import test_mxfp8
import test_norm
import test_norm_backward
import test_softmax
import unicomm as uc
from ranks import Pool, Team
from tensors import FLOATS

pytestmark = pytest.mark.cpu_only

_NEEDS = {"portable": [], "avx2": ["avx2", "f16c"], "avx512": ["avx512bw", "avx512vl", "avx512dq"]}
_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
TEAM = Team("numpy", 3)


@pytest.fixture(
    scope="module", params=[s for s, flags in _NEEDS.items() if _FLAGS.issuperset(flags)]
)
def simd_pool(request):
    def chosen(me):
        from unicomm_shm import _engine

        return _engine.simd

    with Pool(size=TEAM.size, env={"UNICOMM_SIMD": request.param}) as pool:
        assert pool.run(chosen, TEAM) == [request.param] * TEAM.size
        yield pool


@pytest.mark.parametrize("op", ["sum", "avg", "max", "min", "prod"])
def test_reductions_at_every_tail_length(simd_pool, op):
    def body(me):
        integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
        for dtype in (*FLOATS, *(integers if op != "avg" else ())):
            for length in (*range(66), 255, 321, 20_001):
                parts = me.each([length], dtype)
                found = uc.all_reduce(me.mine(parts, "offset"), op=op, group=me.group)
                me.assert_same(found, dense.reduce(parts, op))

    simd_pool.run(body, TEAM)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value(simd_pool, dtype):
    def body(me):
        values = np.arange(2**16, dtype=np.uint16).view(dtype)
        parts = [values, np.roll(values, 1), me.rng.permutation(values)]
        for op in ("sum", "avg", "prod"):
            expected = dense.reduce(parts, op)
            expected.view(np.uint16)[np.isnan(expected)] = 0x7FFF  # the only NaN that results use
            me.assert_same(uc.all_reduce(me.mine(parts), op=op, group=me.group), expected)

    simd_pool.run(body, TEAM)


def test_floats_need_no_alignment(simd_pool):
    def body(me):
        parts = me.each([101])
        x = np.frombuffer(bytearray(b"\0" + parts[me.rank].tobytes()), np.float32, offset=1)
        me.assert_same(uc.all_reduce(x, out=x, group=me.group), dense.reduce(parts))

    simd_pool.run(body, TEAM)


@pytest.mark.parametrize("dtype", FLOATS)
def test_fused_kernels(simd_pool, dtype):
    simd_pool.run(test_norm.test_against_the_formula, TEAM, {"dtype": dtype})
    simd_pool.run(test_attention.test_helix_merge_is_full_attention, TEAM, {"dtype": dtype})
    simd_pool.run(test_mxfp8.test_dequantize_every_code_at_every_scale, TEAM, {"dtype": dtype})


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradient_kernels(simd_pool, dtype):
    norm = test_norm_backward.test_at_every_tail_and_in_several_parts
    for uses_h in (True, False):
        simd_pool.run(norm, Team("numpy", 1), {"dtype": dtype, "uses_h": uses_h})
    simd_pool.run(test_softmax.check_kernels, Team("numpy", 1), {"dtype": dtype})


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_quantize(simd_pool, dtype):
    for rounding in ("floor", "ceil"):
        arguments = {"dtype": dtype, "rounding": rounding}
        simd_pool.run(test_mxfp8.test_quantize_against_gfloat, Team("numpy", 1), arguments)
    simd_pool.run(test_mxfp8.test_quantized_reduce_scatter, TEAM, {"dtype": dtype, "op": "avg"})


def test_fp8_kernels(simd_pool):
    for dtype in FLOATS[:3]:
        simd_pool.run(test_fp8.test_quantize_against_gfloat, Team("numpy", 1), {"dtype": dtype})
    for body in (
        test_fp8.test_shapes_and_layouts,
        test_fp8.test_dequantize_every_code,
        test_fp8.test_a_block_with_nan_or_infinity_becomes_nan,
    ):
        simd_pool.run(body, Team("numpy", 1))
    arguments = {"quant": "fp8", "dtype": "bfloat16", "op": "avg"}
    simd_pool.run(test_fp8.test_quantized_reductions, TEAM, arguments)


def test_combine(simd_pool):
    simd_pool.run(test_moe.test_other_dtypes_and_strides, Team("numpy", 2), {"layout": "expert"})
    simd_pool.run(test_moe.test_many_experts_and_slots, TEAM, {"layout": "rank"})


def test_an_unknown_instruction_set_is_named():
    script = "import numpy, unicomm; unicomm.all_reduce(numpy.ones(1))"
    env = {**os.environ, "UNICOMM_SIMD": "mmx"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, timeout=60)
    assert done.returncode != 0
    assert b"UNICOMM_SIMD=mmx" in done.stderr
