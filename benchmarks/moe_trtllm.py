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
    return load("moe-trtllm-workspace", build)


class AllToAll:
    """All ranks' workspaces. `overlap` turns programmatic dependent launch on.

    A combine reads the rows where they have arrived, as in its mode `payload_in_workspace`. It ends
    with no barrier, so calls take turns with two buffers of rows.
    """

    def __init__(self, x: list[Any], top_k: int, experts: int, overlap: bool) -> None:
        size, (tokens, hidden) = len(x), x[0].shape
        ints = functools.partial(torch.zeros, dtype=torch.int32, device="cuda")
        # In the order of Workspace in the .cu file, which ends with the rows.
        shapes = [512], *[[tokens, top_k]] * 2, *[[size * tokens, top_k]] * 2
        self._tables = [[*map(ints, shapes)] for _ in x]
        self._rows = [x[0].new_zeros(size, size * tokens, hidden) for _ in range(2)]
        self._turns = [0] * size
        self._problems = []
        for buffers in self._rows:
            spaces = [[*tables, rows] for tables, rows in zip(self._tables, buffers, strict=True)]
            addresses = [each.data_ptr() for space in spaces for each in space]
            words = size, tokens, hidden, top_k, experts, overlap, *addresses
            self._problems.append((ctypes.c_int64 * (6 + _MAX_RANKS * len(spaces[0])))(*words))

    def dispatch(self, rank: int, x: Any, ids: Any, weights: Any) -> Any:
        turn = self._turns[rank] = 1 - self._turns[rank]
        launch(_library().trtllm_dispatch, self._problems[turn], rank, x, ids, weights)
        return self._rows[turn][rank]

    def combine(self, rank: int, out: Any) -> Any:
        launch(_library().trtllm_combine, self._problems[self._turns[rank]], rank, out)
        return out
