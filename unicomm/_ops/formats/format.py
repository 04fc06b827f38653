"""What a quantised format is, and a way to quantise to one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..._call.checks import require_dtype, require_shape
from ..._contracts.framework import Framework
from ..._contracts.kernels import Kernels
from ..._contracts.spec import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, Spec, Tensor

QUANTIZABLE = (FLOAT16, BFLOAT16, FLOAT32)
Quantizer = Callable[[Kernels], Callable[[Tensor, bool, Tensor, Tensor], None]]


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """Codes, and a scale for each block of the last dimension.

    Only `specs` and `elements` know how many codes an element takes.
    """

    name: str
    #: The named tuple of `data` and `scales` that users hold.
    pair: type[Any]
    block: int
    #: Those of `data` and `scales`.
    dtypes: list[DType]
    #: Whether dequantising to bfloat16 loses nothing.
    fits_bfloat16: bool
    #: Whether an operand may instead have a scale for the tensor, for each row or for each tile.
    has_coarse_scales: bool
    #: These pick the format's methods from a device's kernels.
    quantizer: Quantizer
    #: For a reduction, which must keep gradients of any size.
    summand_quantizer: Quantizer
    dequantizer: Callable[[Kernels], Callable[[Tensor, Tensor, int, int, Tensor], None]]

    def __repr__(self) -> str:
        return self.name

    def blocks(self, length: int) -> int:
        """The last one may be short."""
        return (length + self.block - 1) // self.block

    def specs(self, spec: Spec) -> tuple[Spec, Spec]:
        """The data and the scales of a tensor of this shape."""
        scales_shape = (*spec.shape[:-1], self.blocks(spec.shape[-1]))
        return spec.like(dtype=self.dtypes[0]), spec.like(scales_shape, self.dtypes[1])

    def elements(self, data: Spec) -> Spec:
        """`data` with the shape of the tensor that it holds."""
        return data

    def scale_shapes(self, data: Spec, coarse: bool, tiled: bool) -> dict[str, tuple[int, ...]]:
        """By what shares a scale."""
        blocks = self.specs(self.elements(data))[1].shape
        shapes = {f"each {self.block} elements along the last dim": blocks}
        if coarse and self.has_coarse_scales:
            shapes |= {"each row": (*blocks[:-1], 1), "the tensor": (1,)}
            if tiled and len(blocks) == 2:
                shapes[f"each {self.block} x {self.block} tile"] = self.blocks(blocks[0]), blocks[1]
        return shapes

    def require(
        self, name: str, data: Spec, scales: Spec, *, coarse: bool = False, tiled: bool = False
    ) -> None:
        """Raises unless the two make a tensor of this format."""
        why = f" in {self.name}"
        require_dtype(f"{name}.data", data, self.dtypes[:1], why)
        require_dtype(f"{name}.scales", scales, self.dtypes[1:], why)
        require_shape(f"{name}.data", data, len(data.shape) > 0, "[..., K]")
        shapes = self.scale_shapes(data, coarse, tiled)
        if scales.shape not in shapes.values():
            fitting = ", or ".join(f"{list(shape)} for {what}" for what, shape in shapes.items())
            raise ValueError(
                f"{name}.scales must have shape {fitting}, not {list(scales.shape)}: "
                f"{name}.data is {self.name} {data}"
            )

    def require_whole_blocks(self, data: Spec, dim: int, lengths: Sequence[int]) -> None:
        """Raises unless slices of these lengths along `dim` keep each block with its scale."""
        if dim == len(data.shape) - 1 and any(length % self.block for length in lengths[:-1]):
            raise ValueError(
                f"{self.name} lengths {list(lengths)} along the last dim "
                f"cut through blocks of {self.block}"
            )

    def by_block(self, framework: Framework, pair: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The data, and a scale for each block, whichever of `scale_shapes` the given ones have."""
        data, scales = pair
        given, wanted = framework.spec(scales), self.specs(self.elements(framework.spec(data)))[1]
        if given.shape == wanted.shape:
            return data, scales
        if not wanted.numel:
            return data, framework.empty(wanted)
        (given_rows, given_blocks), (rows, blocks) = given.matrix, wanted.matrix
        repeats = 1 if given_rows == rows else rows if given_rows == 1 else self.block
        scales = framework.reshape(framework.dense(scales), (given_rows, 1, given_blocks))
        scales = framework.namespace.broadcast_to(scales, (given_rows, repeats, blocks))
        scales = framework.reshape(framework.dense(scales), (given_rows * repeats, blocks))
        return data, framework.reshape(scales[:rows], wanted.shape)

    def dequantize(self, kernels: Kernels, pair: Sequence[Tensor], dtype: DType) -> Tensor:
        framework = kernels.framework
        data, scales = map(framework.dense, self.by_block(framework, pair))
        computed = FLOAT32 if dtype == FLOAT64 else dtype
        out = framework.empty(self.elements(framework.spec(data)).like(dtype=computed))
        self.dequantizer(kernels)(data, scales, 1, 1, out)
        return framework.cast(out, dtype)


@dataclass(frozen=True, eq=False)
class Quantization:
    """A value of `quant=`: a format, and a rule for its scales."""

    name: str
    format: Format
    #: Whether a scale is rounded up to a power of two.
    round_up: bool
    is_summand: bool = False

    def quantize(self, kernels: Kernels, x: Tensor) -> Any:
        """The format's pair for a dense `x`."""
        framework = kernels.framework
        data, scales = map(framework.empty, self.format.specs(framework.spec(x)))
        self.quantize_into(kernels, x, data, scales)
        return self.format.pair(data, scales)

    def quantize_into(self, kernels: Kernels, x: Tensor, data: Tensor, scales: Tensor) -> None:
        quantizer = self.format.summand_quantizer if self.is_summand else self.format.quantizer
        quantizer(kernels)(x, self.round_up, data, scales)


def operand_names(name: str, format: Format | None) -> list[str]:
    """What errors call an operand's tensors."""
    return [f"{name}.data", f"{name}.scales"] if format else [name]
