"""What a quantised format is, and a way to quantise to one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..._call.checks import require_dtype, require_shape
from ..._contracts.kernels import Kernels
from ..._contracts.spec import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8, DType, Spec, Tensor

QUANTIZABLE = (FLOAT16, BFLOAT16, FLOAT32)


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A byte for each element, and a scale for each block of the last dimension."""

    name: str
    #: The named tuple of `data` and `scales` that users hold.
    pair: type[Any]
    block: int
    #: Steps tell the formats apart by this.
    scale_dtype: DType
    #: Whether dequantising to bfloat16 loses nothing.
    fits_bfloat16: bool
    #: These pick the format's two methods from a device's kernels.
    quantizer: Callable[[Kernels], Callable[[Tensor, bool, Tensor, Tensor], None]]
    dequantizer: Callable[[Kernels], Callable[[Tensor, Tensor, int, int, Tensor], None]]

    def __repr__(self) -> str:
        return self.name

    def blocks(self, length: int) -> int:
        """The last one may be short."""
        return (length + self.block - 1) // self.block

    def specs(self, spec: Spec) -> tuple[Spec, Spec]:
        """The data and the scales of a tensor of this shape."""
        scales_shape = (*spec.shape[:-1], self.blocks(spec.shape[-1]))
        return spec.like(dtype=UINT8), spec.like(scales_shape, self.scale_dtype)

    def require(self, name: str, data: Spec, scales: Spec) -> None:
        """Raises unless the two make a tensor of this format."""
        why = f" in {self.name}"
        require_dtype(f"{name}.data", data, [UINT8], why)
        require_dtype(f"{name}.scales", scales, [self.scale_dtype], why)
        require_shape(f"{name}.data", data, len(data.shape) > 0, "[..., K]")
        expected = self.specs(data)[1].shape
        if scales.shape != expected:
            raise ValueError(
                f"{name}.scales must have shape {list(expected)}, not {list(scales.shape)}: "
                f"{self.name} has a scale for each {self.block} elements along the last dim of "
                f"{name}.data {data}"
            )

    def dequantize(self, kernels: Kernels, pair: Sequence[Tensor], dtype: DType) -> Tensor:
        framework = kernels.framework
        data, scales = map(framework.dense, pair)
        computed = FLOAT32 if dtype == FLOAT64 else dtype
        out = framework.empty(framework.spec(data).like(dtype=computed))
        self.dequantizer(kernels)(data, scales, 1, 1, out)
        return framework.cast(out, dtype)


@dataclass(frozen=True, eq=False)
class Quantization:
    """A value of `quant=`: a format, and a rule for its scales."""

    name: str
    format: Format
    #: Whether a scale is rounded up to a power of two.
    round_up: bool

    def quantize(self, kernels: Kernels, x: Tensor) -> Any:
        """The format's pair for a dense `x`."""
        framework = kernels.framework
        data, scales = map(framework.empty, self.format.specs(framework.spec(x)))
        self.quantize_into(kernels, x, data, scales)
        return self.format.pair(data, scales)

    def quantize_into(self, kernels: Kernels, x: Tensor, data: Tensor, scales: Tensor) -> None:
        self.format.quantizer(kernels)(x, self.round_up, data, scales)


def operand_names(name: str, format: Format | None) -> list[str]:
    """What errors call an operand's tensors."""
    return [f"{name}.data", f"{name}.scales"] if format else [name]
