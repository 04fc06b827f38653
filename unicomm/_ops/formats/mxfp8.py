"""MXFP8: E4M3 in blocks of 32, with power-of-two scales."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._call.checks import require_choice
from ..._contracts.arguments import named
from ..._contracts.kernels import MXFP8_BLOCK
from ..._contracts.spec import UINT8, Tensor
from . import convert
from .format import Format, Quantization


class MXFP8(NamedTuple):
    """An OCP MX v1.0 tensor: each 32 elements of the last dimension share a power-of-two scale."""

    #: uint8 `[..., K]`, holding E4M3.
    data: Tensor
    #: uint8 `[..., ceil(K / 32)]`, holding E8M0.
    scales: Tensor


FORMAT = Format(
    "MXFP8",
    MXFP8,
    MXFP8_BLOCK,
    dtypes=[UINT8, UINT8],
    fits_bfloat16=True,
    has_coarse_scales=False,
    quantizer=lambda kernels: kernels.quantize,
    summand_quantizer=lambda kernels: kernels.quantize,
    dequantizer=lambda kernels: kernels.dequantize,
)
FLOOR = Quantization("mxfp8", FORMAT, round_up=False)
CEIL = Quantization("mxfp8_ceil", FORMAT, round_up=True)


def mxfp8_quantize(x: Tensor, *, rounding: str = "floor") -> MXFP8:
    """Quantises blocks of 32 along the last dimension. It does not communicate.

    The last block may be short. A block that holds a NaN or an infinity becomes all NaN.
    docs/formats.md bounds the errors.

    Args:
        x: float16, bfloat16 or float32 `[..., K]`.
        rounding: The rule for a block's scale. With "floor", OCP's rule, the block's largest values
            may clip. With "ceil", Transformer Engine's, none does.

    Returns:
        uint8 `data` of `[..., K]`, and uint8 `scales` of `[..., ceil(K / 32)]`.

    Gradient:
        None.

    Raises:
        TypeError: `x` has another dtype.
        ValueError: `x` has no dimension, or `rounding` is unknown.

    Examples:
        >>> q = uc.mxfp8_quantize(np.ones((4, 40), np.float32))
        >>> q.data.shape, q.scales.shape
        ((4, 40), (4, 2))
    """
    try:
        require_choice("rounding", rounding, ("floor", "ceil"))
    except ValueError as error:
        raise named("mxfp8_quantize", error) from None
    q: MXFP8 = convert.quantize("mxfp8_quantize", CEIL if rounding == "ceil" else FLOOR, x)
    return q


def mxfp8_dequantize(q: MXFP8, dtype: Any = "float32") -> Tensor:
    """Gives the values of an MXFP8 tensor. It does not communicate.

    Args:
        q: What `mxfp8_quantize` returns, or an `MXFP8` made of such tensors.
        dtype: The float type to round to, by name or as the framework's dtype.

    Returns:
        A tensor in the shape of `q.data`.

    Gradient:
        None.

    Raises:
        TypeError: `q` is not an `MXFP8`, or a dtype is wrong.
        ValueError: The scales' shape does not match the data's.

    Examples:
        >>> x = np.array([500, 3], np.float32)
        >>> uc.mxfp8_dequantize(uc.mxfp8_quantize(x))  # 500 has clipped
        array([448.,   3.], dtype=float32)
        >>> uc.mxfp8_dequantize(uc.mxfp8_quantize(x, rounding="ceil"))
        array([512.,   3.], dtype=float32)
    """
    return convert.dequantize("mxfp8_dequantize", FORMAT, q, dtype)
