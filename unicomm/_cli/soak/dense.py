"""What the ops must give, in plain NumPy and with none of unicomm's kernels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FOLDS: dict[str, np.ufunc] = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "avg": np.add,
}


def fold(parts: Sequence[Array], op: str = "sum") -> Array:
    """The reduction in rank order, with 16-bit floats widened and not yet rounded."""
    dtype = parts[0].dtype
    total = parts[0].astype(np.float32 if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype)
    for part in parts[1:]:
        FOLDS[op](total, part.astype(total.dtype, copy=False), out=total)
    if op == "avg":
        total /= len(parts)
    return total


def piece(array: Array, sizes: Sequence[int], index: int, dim: int = 0) -> Array:
    edges = [0, *itertools.accumulate(sizes)]
    return array[(slice(None),) * (dim % array.ndim) + (slice(edges[index], edges[index + 1]),)]


def quantize(x: Array) -> tuple[Array, Array]:
    """The data and scale bytes of finite values in MXFP8, by OCP's rule."""
    wide, width = x.astype(np.float32), x.shape[-1]
    fraction, exponent = np.frexp(np.maximum.reduceat(np.abs(wide), np.arange(0, width, 32), -1))
    exponent = np.where(fraction == 0, -127, np.maximum(exponent - 9, -127))
    scaled = np.ldexp(wide, -exponent.repeat(32, -1)[..., :width])
    data = np.minimum(np.maximum(scaled, -448), 448).astype(ml_dtypes.float8_e4m3fn)
    return data.view(np.uint8), (exponent + 127).astype(np.uint8)


def through_mxfp8(x: Array) -> Array:
    data, scales = quantize(x)
    exponent = (scales.astype(np.int32) - 127).repeat(32, -1)[..., : x.shape[-1]]
    values: Array = np.ldexp(data.view(ml_dtypes.float8_e4m3fn).astype(np.float32), exponent)
    return values
