"""DeepEP 2.5's dispatch and combine, built from the headers in the package sgl-deep-ep-v25."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peer_builds import folder_of, launch, load, nvcc

_MAX_RANKS, _SIGNAL_BYTES = 8, 16 << 20


class Shape(NamedTuple):
    """DeepEP compiles all of these in."""

    ranks: int
    sms: int
    expands: bool
    tokens: int
    hidden: int
    top_k: int
    experts: int


@functools.cache
def library(shape: Shape) -> ctypes.CDLL:
    def build(path: Path, architecture: str) -> None:
        here, headers = Path(__file__).parent, folder_of("sgl-deep-ep-v25", "deep_ep_v25/include")
        macros = [f"-D{name.upper()}={int(value)}" for name, value in shape._asdict().items()]
        macros.append(f"-DALL_SMS={torch.cuda.get_device_properties().multi_processor_count}")
        includes = f"-I{here / 'deep_ep_on_one_gpu'}", f"-I{headers}"
        options = "-std=c++20", "-Xlinker", "-Bsymbolic"  # libraries share their kernels' names
        nvcc(path, f"{architecture}a", *options, *macros, *includes, here / "moe_deep_ep.cu")

    return load("-".join(["moe-deep-ep", *(str(int(value)) for value in shape)]), build)


class Buffers:
    """All ranks' memory. `rows` is the most that a rank gets."""

    def __init__(
        self, shape: Shape, x: list[Any], ids: list[Any], weights: list[Any], rows: int
    ) -> None:
        self._library, arrivals = library(shape), shape.ranks * shape.tokens
        if error := self._library.deep_ep_load():  # loading later would wait for a spinning rank
            raise RuntimeError(f"loading DeepEP's kernels failed with CUDA error {error}")
        zeros = functools.partial(torch.zeros, device="cuda", dtype=torch.int32)
        slot_bytes = 2 * shape.hidden + 12 * shape.top_k + 128
        rows = max(rows, arrivals)
        self._spaces = [
            {  # in the order of Rank in the .cu file
                "window": zeros(_SIGNAL_BYTES + (arrivals + shape.tokens) * slot_bytes >> 2),
                "x": x[rank],
                "ids": ids[rank].long(),
                "weights": weights[rank],
                "rank_ends": zeros(shape.ranks),
                "expert_ends": zeros(shape.experts + 1),
                "expert_counts": zeros(shape.experts),
                "slots": zeros(shape.tokens, shape.top_k),
                "rows": x[0].new_zeros(rows, shape.hidden),
                "row_ids": zeros(rows, shape.top_k, dtype=torch.int64),
                "row_weights": zeros(rows, shape.top_k),
                "sources": zeros(arrivals, 2 + shape.top_k),
                "out": torch.empty_like(x[rank]),
            }
            for rank in range(shape.ranks)
        ]
        addresses = [each.data_ptr() for space in self._spaces for each in space.values()]
        self._ranks = (ctypes.c_int64 * (_MAX_RANKS * len(self._spaces[0])))(*addresses)

    def dispatch(self, rank: int, all_sms: bool) -> Any:
        launch(self._library.deep_ep_dispatch, self._ranks, rank, all_sms)
        return self._spaces[rank]["rows"]

    def combine(self, rank: int, all_sms: bool) -> Any:
        launch(self._library.deep_ep_combine, self._ranks, rank, all_sms)
        return self._spaces[rank]["out"]
