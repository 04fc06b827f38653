"""FP8: E4M3 in blocks of 128, with float32 scales."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._contracts.kernels import FP8_BLOCK
from ..._contracts.spec import FLOAT32, Tensor
from . import convert
from .format import Format, Quantization


class FP8(NamedTuple):
    """A tensor in which each 128 elements of the last dimension share a float32 scale."""

    #: uint8 `[..., K]`, holding E4M3.
    data: Tensor
    #: float32 `[..., ceil(K / 128)]`. A value is its E4M3 times its block's scale.
    scales: Tensor


FP8.__module__ = "unicomm"  # pickles then hold the public name, and this file may move

FORMAT = Format(
    "FP8",
    FP8,
    FP8_BLOCK,
    scale_dtype=FLOAT32,
    fits_bfloat16=False,
    quantizer=lambda kernels: kernels.quantize_fp8,
    dequantizer=lambda kernels: kernels.dequantize_fp8,
)
EXACT = Quantization("fp8", FORMAT, round_up=False)
POWER_OF_TWO = Quantization("fp8_pow2", FORMAT, round_up=True)


def fp8_quantize(x: Tensor, *, power_of_two: bool = False) -> FP8:
    """Quantises along the last dimension. A block that holds a NaN or an infinity becomes all NaN.

    A block's scale is max(its largest magnitude, 1e-4) / 448, which `power_of_two` rounds up.
    """
    if power_of_two is not True and power_of_two is not False:
        raise TypeError(f"fp8_quantize: power_of_two must be True or False, not {power_of_two!r}")
    q: FP8 = convert.quantize("fp8_quantize", POWER_OF_TWO if power_of_two else EXACT, x)
    return q


def fp8_dequantize(q: FP8, dtype: Any = "float32") -> Tensor:
    """The float32 products of an FP8 tensor's data and scales, rounded to `dtype`."""
    return convert.dequantize("fp8_dequantize", FORMAT, q, dtype)
