"""TensorRT-LLM's Helix all-to-all, built from the flashinfer-python package."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from peer_builds import launch, load, nvcc_with_trtllm

_launching = threading.Lock()  # its launcher fills a cache without one


def build(library: Path, architecture: str) -> None:
    nvcc_with_trtllm(library, architecture, Path(__file__).with_suffix(".cu"), "common/cudaUtils.h")


@functools.cache
def _library() -> ctypes.CDLL:
    library = load("helix-trtllm", build)
    library.workspace_bytes.restype = ctypes.c_size_t
    return library


def all_to_all(
    blocks: int, partial: Sequence[Any], stats: Sequence[Any], overlap: bool
) -> Callable[[int], tuple[Any, Any]]:
    """A function that runs it for a rank. `overlap` turns programmatic dependent launch on."""
    library, (*_, size, width) = _library(), partial[0].shape
    workspaces = torch.empty(size, library.workspace_bytes(size), dtype=torch.uint8, device="cuda")
    for own in workspaces:
        launch(library.initialize, own, size)
    results = [
        (torch.empty_like(o), torch.empty_like(s)) for o, s in zip(partial, stats, strict=True)
    ]
    shape = size, partial[0].numel() // (size * width), width

    def call(rank: int) -> tuple[Any, Any]:
        tensors = partial[rank], stats[rank], *results[rank], workspaces
        with _launching:
            launch(library.all_to_all, *tensors, rank, *shape, blocks, overlap)
        return results[rank]

    return call
