"""PaddleFleet's `deep_ep`, which is a port of DeepEP itself and has its order of arguments."""

from __future__ import annotations

import paddle

from _unicomm_shared.deep_ep.buffer import FLOAT32_MANTISSA_BITS, OriginalBuffer
from _unicomm_shared.deep_ep.config import Config
from _unicomm_shared.deep_ep.low_latency import SCALES_PER_WORD
from unicomm.plugin import Tensor

from ._deep_ep_module import (
    EventOverlap,
    PaddleBuffer,
    get_event_from_calc_stream,
    get_event_from_comm_stream,
    get_event_from_custom_stream,
)

__all__ = [
    "Buffer",
    "Config",
    "EventOverlap",
    "get_event_from_calc_stream",
    "get_event_from_comm_stream",
    "get_event_from_custom_stream",
    "topk_idx_t",
]

topk_idx_t = paddle.int64


class Buffer(OriginalBuffer, PaddleBuffer):
    @staticmethod
    def _as_ue8m0(scales: Tensor) -> Tensor:
        experts, blocks, rows = scales.shape
        exponents = (scales.view("int32") >> FLOAT32_MANTISSA_BITS).astype("uint8")
        if missing := -blocks % SCALES_PER_WORD:
            exponents = paddle.concat(
                [exponents, paddle.zeros([experts, missing, rows], "uint8")], 1
            )
        by_word = exponents.reshape([experts, -1, SCALES_PER_WORD, rows]).transpose([0, 1, 3, 2])
        return by_word.contiguous().view("int32").squeeze(-1)
