"""cuBLAS's GEMM on FP8 with a scale for each block or tile of 128, through `torch._scaled_mm`."""

from __future__ import annotations

import torch

from unicomm.plugin import FP8_BLOCK, Device, Spec, Tensor

#: cuBLAS wants addresses, and the lengths of rows and columns, to be multiples of this.
_ALIGNMENT = 16


def takes(b: Spec) -> bool:
    columns, inner = b.shape
    return not (columns % _ALIGNMENT or inner % FP8_BLOCK) and _has_block_scales(b.device)


def _has_block_scales(device: Device) -> bool:
    """Only Hopper has them, from CUDA 12.9 and torch 2.9."""
    if device.type != "cuda" or not torch.version.cuda or torch.__version__ < (2, 9):
        return False
    cuda = tuple(map(int, torch.version.cuda.split(".")))
    return cuda >= (12, 9) and bool(torch.cuda.get_device_capability(device.ordinal) == (9, 0))


def multiply(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, out: Tensor) -> None:
    (rows, columns), product = out.shape, out
    if missing := -rows % _ALIGNMENT:
        a, a_scales = (torch.nn.functional.pad(part, (0, 0, 0, missing)) for part in (a, a_scales))
        product = out.new_empty((rows + missing, columns))
    # It takes the scales of one block of K side by side, for all rows.
    scales = _aligned(a_scales.t()).t(), _weight_scales(b_scales, columns)
    a, b = _aligned(a).view(torch.float8_e4m3fn), _aligned(b).view(torch.float8_e4m3fn)
    torch._scaled_mm(a, b.t(), *scales, out_dtype=out.dtype, out=product)
    if missing:
        out.copy_(product[:rows])


multiply.takes_tiles = True  # type: ignore[attr-defined]


def _weight_scales(scales: Tensor, rows: int) -> Tensor:
    if scales.shape[0] < rows:  # a scale for each tile
        # Versions of torch disagree on how other shapes are padded.
        if not (rows % FP8_BLOCK or scales.shape[1] * scales.itemsize % _ALIGNMENT):
            return _aligned(scales).t()
        scales = scales.repeat_interleave(FP8_BLOCK, 0)[:rows]
    return _aligned(scales.t())


def _aligned(matrix: Tensor) -> Tensor:
    """Row-major even in a dim of length 1, whose stride `contiguous` would leave as it is."""
    if matrix.stride() == (matrix.shape[1], 1) and not matrix.data_ptr() % _ALIGNMENT:
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)
