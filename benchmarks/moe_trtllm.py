"""TensorRT-LLM's one-sided MoE all-to-all, built from the flashinfer-python package."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from peer_builds import launch, load, nvcc_with_trtllm

_MAX_RANKS = 8


def build(library: Path, architecture: str) -> None:
    source = Path(__file__).with_suffix(".cu")
    nvcc_with_trtllm(library, architecture, source, "kernels/quantization.cuh")


@functools.cache
def _library() -> ctypes.CDLL:
    return load("moe-trtllm", build)


class AllToAll:
    """All ranks' workspaces. `overlap` turns programmatic dependent launch on."""

    def __init__(self, x: list[Any], top_k: int, experts: int, overlap: bool) -> None:
        size, (tokens, hidden) = len(x), x[0].shape
        ints = functools.partial(torch.zeros, dtype=torch.int32, device="cuda")
        self._workspaces = [
            {  # in the order of Workspace in the .cu file
                "state": ints(512),
                "target_ranks": ints(tokens, top_k),
                "target_indices": ints(tokens, top_k),
                "rows": x[0].new_zeros(size * tokens, hidden),
                "ids": ints(size * tokens, top_k),
                "weights": ints(size * tokens, top_k),
                "staged": x[0].new_zeros(size * tokens, hidden),
            }
            for _ in x
        ]
        addresses = [each.data_ptr() for space in self._workspaces for each in space.values()]
        words = size, tokens, hidden, top_k, experts, overlap, *addresses
        self._problem = (ctypes.c_int64 * (6 + _MAX_RANKS * len(self._workspaces[0])))(*words)

    def dispatch(self, rank: int, x: Any, ids: Any, weights: Any) -> Any:
        launch(_library().trtllm_dispatch, self._problem, rank, x, ids, weights)
        return self._workspaces[rank]["rows"]

    def combine(self, rank: int, y: Any, out: Any) -> Any:
        launch(_library().trtllm_combine, self._problem, rank, y, out)
        return out
