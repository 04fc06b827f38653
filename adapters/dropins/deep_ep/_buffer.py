"""`Buffer` for torch."""

from __future__ import annotations

import torch

from _unicomm_shared.deep_ep.buffer import FLOAT32_MANTISSA_BITS, OriginalBuffer
from _unicomm_shared.deep_ep.low_latency import SCALES_PER_WORD
from unicomm.plugin import Tensor

from .utils import _probe


class Buffer(OriginalBuffer):
    _probe = staticmethod(_probe)

    @staticmethod
    def _version(tensor: Tensor) -> int | None:
        return None if tensor.is_inference() else tensor._version

    @staticmethod
    def _as_ue8m0(scales: Tensor) -> Tensor:
        experts, blocks, rows = scales.shape
        if missing := -blocks % SCALES_PER_WORD:
            scales = torch.nn.functional.pad(scales, (0, 0, 0, missing))
        words = (blocks + missing) // SCALES_PER_WORD
        packed = scales.new_empty((experts, words, rows, SCALES_PER_WORD), dtype=torch.uint8)
        bits = scales.view(torch.int32).view(experts, words, SCALES_PER_WORD, rows).transpose(2, 3)
        packed.copy_(bits >> FLOAT32_MANTISSA_BITS)  # with `out=`, CUDA would narrow first
        return packed.view(torch.int32).squeeze(-1)
