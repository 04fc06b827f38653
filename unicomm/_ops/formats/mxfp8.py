"""MXFP8: E4M3 in blocks of 32, with power-of-two scales."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._contracts.arguments import named
from ..._contracts.kernels import MXFP8_BLOCK
from ..._contracts.spec import UINT8, Tensor
from ..._engine.checks import require_choice
from . import convert
from .format import Format, Quantization


class MXFP8(NamedTuple):
    """An OCP MX v1.0 tensor: each 32 elements of the last dimension share a power-of-two scale."""

    #: uint8 `[..., K]`, holding E4M3.
    data: Tensor
    #: uint8 `[..., ceil(K / 32)]`, holding E8M0.
    scales: Tensor


MXFP8.__module__ = "unicomm._ops.mxfp8"  # the path in stored pickles

FORMAT = Format(
    "MXFP8",
    MXFP8,
    MXFP8_BLOCK,
    scale_dtype=UINT8,
    fits_bfloat16=True,
    quantizer=lambda kernels: kernels.quantize,
    dequantizer=lambda kernels: kernels.dequantize,
)
FLOOR = Quantization("mxfp8", FORMAT, round_up=False)
CEIL = Quantization("mxfp8_ceil", FORMAT, round_up=True)


def mxfp8_quantize(x: Tensor, *, rounding: str = "floor") -> MXFP8:
    """Quantises along the last dimension. A block that holds a NaN or an infinity becomes all NaN.

    With "floor", OCP's rule for the scale, a block's largest values may clip. With "ceil",
    Transformer Engine's, none does.
    """
    try:
        require_choice("rounding", rounding, ("floor", "ceil"))
    except ValueError as error:
        raise named("mxfp8_quantize", error) from None
    q: MXFP8 = convert.quantize("mxfp8_quantize", CEIL if rounding == "ceil" else FLOOR, x)
    return q


def mxfp8_dequantize(q: MXFP8, dtype: Any = "float32") -> Tensor:
    """The values of an MXFP8 tensor, rounded to `dtype`."""
    return convert.dequantize("mxfp8_dequantize", FORMAT, q, dtype)
