"""The local steps that torch_npu can do in fewer launches than any framework's operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch_npu

from unicomm.plugin import MXFP8_BLOCK, Cell, FrameworkKernels, Spec, Tensor

from . import _cann

_NAN_SCALE, _NAN_CODE = 0xFF, 0x7F
_MOST_GROUPS, _LONGEST_ROW = 1024, 65535


class TorchNpuKernels(FrameworkKernels):
    def narrow_ids(self, ids: Tensor, experts: int, out: Tensor, stray: Cell) -> None:
        mirror: Any = stray.host
        with torch.inference_mode():
            is_stray = ids != ids.clamp(-1, experts - 1)
            out.copy_(ids).masked_fill_(is_stray, -1)
            # No stray is 0. The earlier one takes part, as the host may not have seen it yet.
            lowest, highest = torch.cat([mirror.on_device, (ids * is_stray).view(-1)]).aminmax()
            torch.where(highest > 0, highest, lowest, out=mirror.on_device[0])
            mirror.on_host.copy_(mirror.on_device, non_blocking=True)

    def quantize(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        if not _has_vendor_quantizer(x, round_up):
            return super().quantize(x, round_up, data, scales)
        with torch.inference_mode():
            rows = x.view(-1, x.shape[-1])
            codes, pairs = torch_npu.npu_dynamic_mx_quant(
                rows, dst_type=torch.float8_e4m3fn, scale_alg=int(round_up)
            )
            exponents = pairs.view(len(rows), -1)[:, : x.shape[-1] // MXFP8_BLOCK]
            scales.view(exponents.shape).copy_(exponents)
            blocks = data.view(*exponents.shape, MXFP8_BLOCK)
            blocks.copy_(codes.view(torch.uint8).view(blocks.shape))
            # The vendor leaves the codes of a block with NaN or infinity open.
            blocks.masked_fill_(exponents[..., None] == _NAN_SCALE, _NAN_CODE)

    def grouped_gemm(self, b: Spec) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        groups, *lengths = b.shape
        fits = groups <= _MOST_GROUPS and all(0 < length <= _LONGEST_ROW for length in lengths)
        return _grouped_matmul if fits and b.dtype.name != "float64" else None


def _grouped_matmul(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    grouped_dim = 0 if b.ndim == 3 else 2  # m or k of C[m, n] = A[m, k] B[k, n]
    (product,) = torch_npu.npu_grouped_matmul(
        [a], [b], group_list=ends.long(), split_item=3, group_type=grouped_dim, group_list_type=0
    )
    return product


def _has_vendor_quantizer(x: Tensor, round_up: bool) -> bool:
    """To round up it divides by 448 in float32, which can hide a float32's last bit."""
    dtypes = torch.float16, torch.bfloat16, *[torch.float32] * (not round_up)
    fits = x.dtype in dtypes and x.numel() > 0 and x.shape[-1] % MXFP8_BLOCK == 0
    return fits and _cann.generation() in ("950", "950DT")
