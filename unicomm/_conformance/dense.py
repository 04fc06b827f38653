"""What the ops must give, computed in one process with NumPy from every rank's inputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
#: An array for each rank.
Parts = Sequence[Array]

FOLDS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
}


def wide(array: Any) -> Array:
    return np.asarray(array).astype(np.float64)


def fold(parts: Parts, op: str = "sum") -> Array:
    """The reduction in rank order, with 16-bit floats widened and not yet rounded."""
    dtype = parts[0].dtype
    total = parts[0].astype(np.float32 if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype)
    for part in parts[1:]:
        FOLDS[op](total, part.astype(total.dtype, copy=False), out=total)
    if op == "avg":
        total /= len(parts)
    return total


def reduce(parts: Parts, op: str = "sum") -> Array:
    """`fold`, rounded once."""
    with np.errstate(all="ignore"):
        return fold(parts, op).astype(parts[0].dtype)


def cut(array: Array, sizes: int | Sequence[int], dim: int = 0) -> list[Array]:
    """`sizes` is a list of lengths or a number of equal slices."""
    return np.split(array, sizes if isinstance(sizes, int) else np.cumsum(sizes)[:-1], dim)


def piece(array: Array, sizes: Sequence[int], index: int, dim: int = 0) -> Array:
    """`cut(array, sizes, dim)[index]`, at less cost."""
    edges = [0, *itertools.accumulate(sizes)]
    return array[(slice(None),) * (dim % array.ndim) + (slice(edges[index], edges[index + 1]),)]


def uneven(size: int) -> list[int]:
    """A length for each rank, with a 0 among them from two ranks on."""
    return ([3, 0, 5, 1] * size)[:size]


def rmsnorm(h: Array, weight: Array, eps: float) -> Any:
    return h / np.sqrt((h * h).sum(-1, keepdims=True) / max(h.shape[-1], 1) + eps) * weight


def quantize(x: Array, rounding: str = "floor") -> tuple[Array, Array]:
    """MXFP8 of finite values, as data and scale bytes. A test holds it to gfloat."""
    x, width = x.astype(np.float64 if x.dtype == np.float64 else np.float32), x.shape[-1]
    fraction, exponent = np.frexp(np.maximum.reduceat(np.abs(x), np.arange(0, width, 32), -1))
    if rounding == "ceil":
        exponent += fraction > 0.875
    exponent = np.where(fraction == 0, -127, np.minimum(np.maximum(exponent - 9, -127), 127))
    scaled = np.ldexp(x, -exponent.repeat(32, -1)[..., :width]).astype(np.float32, copy=False)
    data = np.minimum(np.maximum(scaled, -448), 448).astype(ml_dtypes.float8_e4m3fn)
    return data.view(np.uint8), (exponent + 127).astype(np.uint8)


def dequantize(data: Array, scales: Array, dtype: type = np.float64) -> Array:
    exponent = (scales.astype(np.int32) - 127).repeat(32, -1)[..., : data.shape[-1]]
    values: Array = np.ldexp(data.view(ml_dtypes.float8_e4m3fn).astype(dtype), exponent)
    return values


def through_mxfp8(x: Array) -> Array:
    return dequantize(*quantize(x), np.float32)


def quantize_fp8(x: Array, power_of_two: bool = False, least: float = 1e-4) -> tuple[Array, Array]:
    """FP8 of finite values, as data bytes and float32 scales."""
    x, width = x.astype(np.float32), x.shape[-1]
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, width, 128), -1)
    scales = np.maximum(largest, np.float32(least)) / np.float32(448)
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(wide(scales)))).astype(np.float32)
    scaled = np.clip(x / scales.repeat(128, -1)[..., :width], -448, 448)
    return scaled.astype(ml_dtypes.float8_e4m3fn).view(np.uint8), scales


def dequantize_fp8(data: Array, scales: Array) -> Array:
    factors = scales.repeat(128, -1)[..., : data.shape[-1]]
    values: Array = data.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * factors
    return values


def quantize_as(quant: str, x: Array) -> tuple[Array, Array]:
    """The data and scales for any value of `quant=`."""
    if quant in ("fp8", "fp8_pow2"):
        return quantize_fp8(x, power_of_two=quant == "fp8_pow2")
    return quantize(x, {"mxfp8": "floor", "mxfp8_ceil": "ceil"}[quant])


def through(quant: str, x: Array) -> Array:
    """The float32 values that are left of x after `quantize_as`."""
    data, scales = quantize_as(quant, x)
    if scales.dtype == np.float32:
        return dequantize_fp8(data, scales)
    return dequantize(data, scales, np.float32)


def through_reduction(quant: str, x: Array) -> Array:
    """`through` for a summand or a sum, whose FP8 scales may be as small as a normal float32."""
    if not quant.startswith("fp8"):
        return through(quant, x)
    return dequantize_fp8(*quantize_fp8(x, quant == "fp8_pow2", 448 / 2**126))


def dequantized_sum(data: Array, factors: Array, dtype: Any, divisor: int = 1) -> Array:
    """The sum over the first dim of E4M3 bytes times their float32 factors, as `dtype`.

    A result up to 9/8 of the dtype's largest becomes that, even if float32 overflows on the way.
    """
    codes = data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    largest = float(ml_dtypes.finfo(np.float32 if np.dtype(dtype).itemsize == 8 else dtype).max)
    with np.errstate(all="ignore"):
        total, shrunk = (
            fold([*codes * (factors * np.float32(factor))]) / np.float32(divisor)
            for factor in (1, 2**-16)
        )
        large = wide(shrunk) * 2**16
        large = np.where(abs(large) <= 1.125 * largest, large.clip(-largest, largest), large)
        return np.where(abs(total) <= largest, total, large.astype(np.float32)).astype(dtype)


class Arrivals(NamedTuple):
    """One rank's rows after a dispatch."""

    #: For each row, its token among all ranks' tokens joined in rank order.
    tokens: Array
    ids: Array
    weights: Array
    counts: Array


def row_numbers(counts: Array, align: int = 1, capacity: int | None = None) -> Array:
    """The row of each arrival, when experts start at multiples of `align` or of `capacity`."""
    rows: list[int] = []
    start = 0
    for count in counts.tolist():
        rows += range(start, start + count)
        start += -(-count // align) * align if capacity is None else capacity
    return np.array(rows, np.int64)


def arrivals(all_ids: Parts, all_weights: Parts, experts: int, layout: str, rank: int) -> Arrivals:
    local = experts // len(all_ids)
    ids = np.concatenate(all_ids) - rank * local
    weights = np.concatenate(all_weights).astype(np.float32)
    here = (ids >= 0) & (ids < local)
    counts = np.bincount(ids[here], minlength=local).astype(np.int64)
    if layout == "rank":
        tokens = np.flatnonzero(here.any(1))
        ids, weights = np.where(here, ids, -1), np.where(here, weights, 0)
        return Arrivals(tokens, ids[tokens], weights[tokens], counts)
    order = np.argsort(ids[here], kind="stable")
    return Arrivals(
        here.nonzero()[0][order], ids[here][order, None], weights[here][order, None], counts
    )
