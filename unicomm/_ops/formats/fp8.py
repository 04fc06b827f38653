"""FP8: E4M3 in blocks of 128, with float32 scales."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._contracts.kernels import FP8_BLOCK
from ..._contracts.spec import FLOAT32, UINT8, Tensor
from . import convert
from .format import Format, Quantization


class FP8(NamedTuple):
    """A tensor in which each 128 elements of the last dimension share a float32 scale."""

    #: uint8 `[..., K]`, holding E4M3.
    data: Tensor
    #: float32 `[..., ceil(K / 128)]`. A value is its E4M3 times its block's scale. A matmul's
    #: operand may instead have `[..., 1]` or `[1]`, and its `b` `[ceil(N / 128), ceil(K / 128)]`.
    scales: Tensor


FORMAT = Format(
    "FP8",
    FP8,
    FP8_BLOCK,
    dtypes=[UINT8, FLOAT32],
    fits_bfloat16=False,
    has_coarse_scales=True,
    quantizer=lambda kernels: kernels.quantize_fp8,
    summand_quantizer=lambda kernels: kernels.quantize_fp8_summand,
    dequantizer=lambda kernels: kernels.dequantize_fp8,
)
EXACT = Quantization("fp8", FORMAT, round_up=False)
POWER_OF_TWO = Quantization("fp8_pow2", FORMAT, round_up=True)


def fp8_quantize(x: Tensor, *, power_of_two: bool = False) -> FP8:
    """Quantises blocks of 128 along the last dimension. It does not communicate.

    A block's scale is `max(its largest magnitude, 1e-4) / 448`. The last block may be short. A
    block that holds a NaN or an infinity becomes all NaN. docs/formats.md bounds the errors.

    Args:
        x: float16, bfloat16 or float32 `[..., K]`.
        power_of_two: Rounds each scale up to a power of two.

    Returns:
        uint8 `data` of `[..., K]`, and float32 `scales` of `[..., ceil(K / 128)]`.

    Gradient:
        None.

    Raises:
        TypeError: `x` has another dtype, or `power_of_two` is not a bool.
        ValueError: `x` has no dimension.

    Examples:
        >>> q = uc.fp8_quantize(np.full(200, 896, np.float32))
        >>> q.data.shape, q.scales
        ((200,), array([2., 2.], dtype=float32))
    """
    if power_of_two is not True and power_of_two is not False:
        raise TypeError(f"fp8_quantize: power_of_two must be True or False, not {power_of_two!r}")
    q: FP8 = convert.quantize("fp8_quantize", POWER_OF_TWO if power_of_two else EXACT, x)
    return q


def fp8_dequantize(q: FP8, dtype: Any = "float32") -> Tensor:
    """Multiplies an FP8 tensor's data by its scales, in float32. It does not communicate.

    Args:
        q: What `fp8_quantize` returns, or an `FP8` made of such tensors.
        dtype: The float type to round to, by name or as the framework's dtype.

    Returns:
        A tensor in the shape of `q.data`.

    Gradient:
        None.

    Raises:
        TypeError: `q` is not an `FP8`, or a dtype is wrong.
        ValueError: The scales' shape does not match the data's.

    Examples:
        >>> uc.fp8_dequantize(uc.fp8_quantize(np.array([448, 100, 1], np.float32)))
        array([448.,  96.,   1.], dtype=float32)
    """
    return convert.dequantize("fp8_dequantize", FORMAT, q, dtype)
