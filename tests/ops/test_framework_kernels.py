"""The local steps in the framework's own operations, which serve devices without our kernels."""

import ml_dtypes
import numpy as np
import pytest

import dense
import test_fp8
from tensors import FLOATS, random_bits
from unicomm._registry.fallback_kernels import FrameworkKernels
from unicomm._registry.frameworks import framework_of
from unicomm._registry.plugins import registry
from unicomm.plugin import Buckets

pytestmark = [pytest.mark.one_host, pytest.mark.sizes(1), pytest.mark.frameworks("torch", "paddle")]


def integers(me):
    unsigned = ["uint16", "uint32", "uint64"] * (me.framework != "paddle")
    return ["int8", "uint8", "int16", "int32", "int64", *unsigned]


def own_kernels(me):
    framework = framework_of(sample := me.tensor([1]))
    device = framework.spec(sample).device
    return registry().kernels[device.type].load(framework, device)


def both_kernels(me):
    """The framework's, then our own."""
    own = own_kernels(me)
    return FrameworkKernels(own.framework, own.device), own


def check(me, name, inputs, *expected):
    """Both sets of kernels must turn the inputs into the bits of the expected arrays."""
    for kernels in both_kernels(me):
        given = [me.tensor(x, "offset") if isinstance(x, np.ndarray) else x for x in inputs]
        outputs = [
            None if x is None else me.tensor(random_bits(me.rng, x.shape, x.dtype), "offset")
            for x in expected
        ]
        getattr(kernels, name)(*given, *outputs)
        for tensor, array in zip(outputs + given, (*expected, *inputs), strict=True):
            if isinstance(array, np.ndarray):
                me.assert_same(tensor, array)


def awkward(me, shape, dtype):
    """Normal values, any bits, and both signs of zero, subnormals, the largest, infinity, NaN."""
    info = ml_dtypes.finfo(dtype)
    edges = np.array([0, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan], dtype)
    edges = me.rng.choice(np.concatenate([edges, -edges]), shape)
    kinds = [me.random(shape, dtype), random_bits(me.rng, shape, dtype), edges]
    pick = me.rng.integers(0, 4, shape)
    return np.where(pick == 0, kinds[2], np.where(pick == 1, kinds[1], kinds[0]))


def rounded(values, dtype):
    """With the one NaN that results use."""
    result = values.astype(dtype)
    bits = result.view(f"i{result.itemsize}")
    bits[np.isnan(result)] = np.iinfo(bits.dtype).max
    return result


def without_warnings():
    return np.errstate(all="ignore")


def test_reduce(me):
    for op in ("sum", "avg", "max", "min", "prod"):
        for dtype in FLOATS:
            parts = awkward(me, (3, 2000), dtype)
            with without_warnings():
                expected = rounded(dense.reduce(list(parts), op), dtype)
                if op in ("max", "min"):  # of two zeros, the earlier
                    first = parts[(parts == 0).argmax(0), np.arange(parts.shape[1])]
                    expected = np.where(expected == 0, first, expected)
            check(me, "reduce", [parts, op], expected)
        for dtype in integers(me) * (op != "avg"):
            parts = random_bits(me.rng, (3, 200), dtype)
            check(me, "reduce", [parts, op], dense.reduce(list(parts), op))
    check(me, "reduce", [np.zeros((3, 0), "float32"), "sum"], np.zeros(0, "float32"))


def test_rounding_at_every_tie(me):
    kernels, _ = both_kernels(me)
    for dtype in ("float16", "bfloat16"):
        with without_warnings():
            values = dense.wide(np.arange(2**16, dtype=np.uint16).view(dtype))
            ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
            total = np.stack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
            expected = rounded(total, dtype)
        zeros = np.full(total.shape, -0.0, dtype)
        normed, h = me.tensor(zeros), me.tensor(zeros)
        kernels.add_rmsnorm(*map(me.tensor, (total, zeros, zeros[0])), 1, normed, h)
        me.assert_same(h, expected)


def test_quantize(me):
    for dtype in ("float32", "bfloat16", "float16"):
        info = ml_dtypes.finfo(dtype)
        # Small integers make ties, and the exponents cover the type's whole range.
        exponents = me.rng.integers(info.minexp - 16, info.maxexp - 9, (3, 200, 1))
        x = np.ldexp(me.rng.integers(-511, 512, (3, 200, 70)) / 1, exponents)
        x = np.ldexp(x, -me.rng.integers(0, 2, x.shape) * me.rng.integers(0, 20, x.shape))
        x = np.concatenate([x.astype(dtype), me.random((3, 50, 70), dtype)], 1)
        x[0, 0], x[0, 1] = -0.0, info.max
        for rounding in ("floor", "ceil"):
            data, scales = dense.quantize(x, rounding)
            broken = x.copy()
            broken[1, :3, 40] = np.inf, -np.inf, np.nan
            data[1, :3, 32:64], scales[1, :3, 1] = 0x7F, 0xFF
            check(me, "quantize", [broken, rounding == "ceil"], data, scales)


def test_dequantize(me):
    for parts, divisor in ((1, 1), (3, 1), (3, 3)):
        data = random_bits(me.rng, (parts, 512, 70), "uint8")
        scales = me.rng.integers(120, 130, (parts, 512, 3), "uint8")
        scales[:, :256] = np.arange(256)[:, None]
        with without_warnings():
            powers = np.ldexp(np.float32(1), scales.astype(np.int32) - 127)
        factors = np.where(scales == 0xFF, np.float32("nan"), powers).repeat(32, -1)[..., :70]
        for dtype in ("float32", "bfloat16", "float16"):
            expected = rounded(dense.dequantized_sum(data, factors, dtype, divisor), dtype)
            check(me, "dequantize", [data, scales, parts, divisor], expected)


@pytest.mark.parametrize(
    ("kernel", "least"), [("quantize_fp8", 1e-4), ("quantize_fp8_summand", 448 / 2**126)]
)
def test_quantize_fp8(me, kernel, least):
    for dtype in ("float32", "bfloat16", "float16"):
        blocks = test_fp8.awkward_blocks(me.rng, dtype)
        x = np.concatenate([blocks, blocks[::-1], blocks[:, :13]], 1)
        x[3] = ml_dtypes.finfo(dtype).max
        for power_of_two in (False, True):
            data, scales = dense.quantize_fp8(x, power_of_two, least)
            broken = x.copy()
            broken[:3, 140] = np.inf, -np.inf, np.nan
            data[:3, 128:256], scales.view(np.uint32)[:3, 1] = 0x7F, 0x7FFFFFFF
            check(me, kernel, [broken, power_of_two], data, scales)


def test_dequantize_fp8(me):
    for parts, divisor in ((1, 1), (3, 1), (3, 3)):
        data = random_bits(me.rng, (parts, 64, 270), "uint8")
        scales = awkward(me, (parts, 64, 3), "float32")
        factors = scales.repeat(128, -1)[..., :270]
        for dtype in ("float32", "bfloat16", "float16"):
            expected = rounded(dense.dequantized_sum(data, factors, dtype, divisor), dtype)
            check(me, "dequantize_fp8", [data, scales, parts, divisor], expected)


def sorted_by_lists(ids, buckets, length):
    first, width, number, capacity, segment, by_token = buckets
    members = [[] for _ in range(number)]
    keys = np.full(ids.shape, -1, np.int32)
    for slot, expert in enumerate(ids.flat):
        if first <= expert < first + width * (1 if segment else number):
            bucket = keys.flat[slot] = slot // segment if segment else (expert - first) // width
            item = slot // ids.shape[1] if by_token else slot
            members[bucket] += [item] * (item not in members[bucket])
    order = np.full(length, -1, np.int32)
    position = np.full((len(ids), number) if by_token else ids.shape, -1, np.int32)
    for bucket, items in enumerate(members):
        start = bucket * capacity if capacity else sum(map(len, members[:bucket]))
        for place, item in enumerate(items, start):
            order[place], position.flat[item * number + bucket if by_token else item] = item, place
    counts = np.array([*map(len, members)], np.int64)
    return counts, order, position, None if by_token else keys


def test_sort_ids(me):
    for shape in ((60, 5), (0, 5), (60, 0)):
        ids = me.rng.integers(-1, 12, shape, "int32")
        for buckets, length in [
            (Buckets(4, 1, 4), 300),
            (Buckets(0, 4, 3), 300),
            (Buckets(0, 4, 3, 300), 900),
            (Buckets(0, 4, 3, by_token=True), 180),
            (Buckets(0, 4, 3, 70, by_token=True), 210),
            (Buckets(4, 4, 3, 100, segment=100), 300),
            (Buckets(4, 4, 1), int((ids // 4 == 1).sum())),
        ]:
            check(me, "sort_ids", [ids, buckets], *sorted_by_lists(ids, buckets, length))


def test_a_sort_drops_what_does_not_fit(me):
    kernels, _ = both_kernels(me)
    ids, counts = me.tensor(np.int32([[1, 0], [1, 0]])), me.tensor(np.int64([9, 9]))
    order, position = me.tensor(np.int32([9])), me.tensor(np.full((2, 2), 9, np.int32))
    kernels.sort_ids(ids, Buckets(0, 1, 2), counts, order, position, None)
    me.assert_same(order, np.int32([1]))
    me.assert_same(position, np.int32([[-1, 0], [-1, -1]]))


def test_take_rows(me):
    for dtype in (*FLOATS, *integers(me), "bool", "float8_e4m3fn", "complex64", "complex128"):
        for count, divisor, fill in ((7, 1, 0), (7, 3, 0xFF * (dtype == "int32")), (0, 1, 0)):
            rows = random_bits(me.rng, (count, 5), dtype)
            index = me.rng.integers(-1, count * divisor, 30, "int32")
            last = np.full((1, 5 * rows.itemsize), fill, np.uint8).view(dtype)
            expected = np.concatenate([rows, last])[index[:25] // divisor]
            check(me, "take_rows", [rows, index, divisor, fill], expected)


def test_sum_rows(me):
    index = me.rng.integers(-9, 40, (30, 6), "int32").clip(-1)
    index[0] = -1
    for dtype in FLOATS:
        rows, wide = me.random((40, 50), dtype), np.promote_types(dtype, np.float32)
        rows[::8] = awkward(me, (5, 50), dtype)
        for keys in (None, me.rng.integers(0, 4, index.shape, "int32")):
            for weights in (None, me.random((40, 1))):
                total = np.zeros((30, 50), wide)
                with without_warnings():
                    terms = rows.astype(wide) * (1 if weights is None else weights)
                    for token, picks in enumerate(index):
                        picks = picks if keys is None else picks[keys[token].argsort(kind="stable")]
                        for pick in picks[picks >= 0]:
                            total[token] += terms[pick]
                    expected = rounded(total, dtype)
                check(me, "sum_rows", [rows, index, keys, weights], expected)


def test_a_stray_id_stays_in_its_cell_until_cleared(me):
    for kernels in both_kernels(me):
        cell, out = kernels.cell(), me.tensor(np.zeros((2, 2), "int32"))

        def narrowed(ids, dtype, kernels=kernels, cell=cell, out=out):
            kernels.narrow_ids(me.tensor(np.array(ids, dtype)), 4, out, cell)
            kernels.synchronize()
            return me.numpy(out).tolist(), cell.host.value

        good = [[0, 3], [-1, 2]]
        for stray, dtype in ((4, "int32"), (-2, "int32"), (2**40 + 1, "int64")):
            assert narrowed(good, dtype) == (good, 0)
            assert narrowed([[0, 3], [stray, 2]], dtype) == (good, stray)
            if isinstance(kernels, FrameworkKernels):
                assert narrowed(good, dtype) == (good, stray)
            kernels.clear(cell)


def test_add_rmsnorm(me):
    kernels, _ = both_kernels(me)
    for dtype in FLOATS:
        total = me.random((2, 3, 50), np.promote_types(dtype, np.float32).name)
        residual, weight = me.random(total.shape, dtype), me.random(50, total.dtype.name)
        normed, h = me.tensor(residual), me.tensor(residual)
        kernels.add_rmsnorm(*map(me.tensor, (total, residual, weight)), 0.1, normed, h)
        added = total + residual.astype(total.dtype)
        me.assert_same(h, added.astype(dtype))
        me.assert_close(normed, dense.rmsnorm(dense.wide(added), weight, 0.1), dtype)


def test_merge_attention(me):
    kernels, _ = both_kernels(me)
    for dtype in FLOATS:
        partial = me.random((5, 3, 8), dtype)
        peak = (me.rng.integers(-16, 16, (5, 3)) / 8).astype(np.float32)
        mass = me.rng.uniform(1, 9, (5, 3)).astype(np.float32)
        peak[0, 1], mass[1, 2], mass[2] = -np.inf, 0, 0
        weights = dense.wide(mass) * np.exp(dense.wide(peak))
        expected = np.einsum("rs,rsd->rd", weights, dense.wide(partial))
        expected /= weights.sum(1, keepdims=True).clip(1e-30)
        partial[weights == 0] = np.nan
        out = me.tensor(np.ones((5, 8), dtype))
        kernels.merge_attention(me.tensor(partial), me.tensor(np.stack([peak + 96, mass], -1)), out)
        me.assert_close(out, expected, dtype, precision=dtype.replace("64", "32"))
