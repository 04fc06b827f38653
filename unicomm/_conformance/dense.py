"""What the ops must give, computed in one process with NumPy from every rank's inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the names bfloat16 and float8_*)
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
#: An array for each rank.
Parts = Sequence[Array]

_FOLDS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
}


def wide(array: Any) -> Array:
    return np.asarray(array).astype(np.float64)


def reduce(parts: Parts, op: str = "sum") -> Array:
    """Widens 16-bit floats, folds the ranks in order and rounds once."""
    dtype = parts[0].dtype
    inner = np.dtype(np.float32) if dtype.name in ("float16", "bfloat16") else dtype
    with np.errstate(all="ignore"):
        total = functools.reduce(_FOLDS[op], (part.astype(inner) for part in parts))
        return np.asarray(total / inner.type(len(parts)) if op == "avg" else total).astype(dtype)


def cut(array: Array, sizes: int | Sequence[int], dim: int = 0) -> list[Array]:
    """`sizes` is a list of lengths or a number of equal slices."""
    return np.split(array, sizes if isinstance(sizes, int) else np.cumsum(sizes)[:-1], dim)


def uneven(size: int) -> list[int]:
    """A length for each rank, with a 0 among them from two ranks on."""
    return ([3, 0, 5, 1] * size)[:size]


def rmsnorm(h: Array, weight: Array, eps: float) -> Any:
    return h / np.sqrt((h * h).sum(-1, keepdims=True) / max(h.shape[-1], 1) + eps) * weight


def quantize(x: Array, rounding: str = "floor") -> tuple[Array, Array]:
    """MXFP8 of finite values, as data and scale bytes. A test holds it to gfloat."""
    width = x.shape[-1]
    count = -(-width // 32)
    padded = np.zeros((*x.shape[:-1], count * 32))
    padded[..., :width] = wide(x)
    blocks = padded.reshape(*x.shape[:-1], count, 32)
    fraction, exponent = np.frexp(np.abs(blocks).max(-1))
    exponent = exponent - 9 + (rounding == "ceil") * (fraction > 0.875)
    exponent = np.where(fraction == 0, -127, exponent.clip(-127, 127))
    scaled = np.ldexp(blocks, -exponent[..., None]).clip(-448, 448).reshape(padded.shape)
    data = scaled[..., :width].astype(np.float32).astype("float8_e4m3fn").view(np.uint8)
    return data, (exponent + 127).astype(np.uint8)


def dequantize(data: Array, scales: Array) -> Any:
    exponent = np.repeat(scales.astype(int) - 127, 32, -1)[..., : data.shape[-1]]
    return np.ldexp(wide(data.view("float8_e4m3fn")), exponent)


def through_mxfp8(x: Array) -> Array:
    return np.asarray(dequantize(*quantize(x)), np.float32)


class Arrivals(NamedTuple):
    """One rank's rows after a dispatch."""

    #: For each row, its token among all ranks' tokens joined in rank order.
    tokens: Array
    ids: Array
    weights: Array
    counts: Array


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
