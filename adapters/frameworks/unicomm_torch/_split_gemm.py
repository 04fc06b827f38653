"""A float32 GEMM of dequantised values on tensor cores, as three float16 ones.

Each value is the sum of a high and a low float16, times a power of two for its row of K. That keeps
22 of its bits, unless it is below 2**-28 of the row's largest. An infinity would become a NaN, but
a quantised block that is not finite is NaN already.
"""

from __future__ import annotations

import torch

from unicomm.plugin import Tensor

#: Below this, splitting the other operand takes longer than the float32 GEMM.
_FEWEST_ROWS = 512
#: Those whose float16 GEMMs are over ten times as fast as their float32 ones.
_CAPABILITIES = (8, 0), (9, 0), (10, 0)
#: Tensor cores cut their sums off, and do not round them. So longer ones would drift.
_LONGEST_SUM = 2048
_HIGHEST_EXPONENT, _LOW_GAIN = 15, 2.0**11


def takes(a: Tensor, out: Tensor) -> bool:
    return bool(
        out.is_cuda
        and out.dtype == torch.float32
        and min(*a.shape, out.shape[1]) >= _FEWEST_ROWS
        and torch.cuda.get_device_capability(out.device) in _CAPABILITIES
        and getattr(torch.backends.cuda.matmul, "fp32_precision", None) != "tf32"
    )


def multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    (a_high, a_low, a_units), (b_high, b_low, b_units) = _split(a, 1), _split(b, 0)
    into = {"out_dtype": torch.float32, "out": out}
    torch.mm(a_low, b_high, **into)
    torch.addmm(out, a_high, b_low, **into)
    kept = 1 / _LOW_GAIN
    for left, right in zip(a_high.split(_LONGEST_SUM, 1), b_high.split(_LONGEST_SUM), strict=True):
        torch.addmm(out, left, right, beta=kept, **into)
        kept = 1
    out.mul_(a_units * b_units)


def _split(matrix: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """`matrix` is `(high + low / _LOW_GAIN) * units`."""
    largest = torch.linalg.vector_norm(matrix, torch.inf, dim, keepdim=True)
    # As bits, a power of two is exact. Neither it nor the unit of `low` may be subnormal.
    biased = (largest.view(torch.int32) >> 23).sub_(_HIGHEST_EXPONENT - 1).clamp_(min=12)
    units = (biased << 23).view(torch.float32)
    gained = matrix * (_LOW_GAIN / units)
    high, low = (torch.empty_like(gained, dtype=torch.float16) for _ in range(2))
    torch.mul(gained, 1 / _LOW_GAIN, out=high)
    torch.sub(gained, high, alpha=_LOW_GAIN, out=low)
    return high, low, units
