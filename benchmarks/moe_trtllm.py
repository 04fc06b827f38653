"""TensorRT-LLM's one-sided MoE all-to-all, built from the flashinfer-python package."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_OPTIONS = "-O3 -std=c++17 -w -shared -Xcompiler -fPIC --expt-relaxed-constexpr"
_MAX_RANKS = 8


@functools.cache
def _library() -> ctypes.CDLL:
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "unicomm")
    library = cache / f"moe-trtllm-{architecture}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        _build(library, architecture)
    return ctypes.CDLL(str(library))


def _build(library: Path, architecture: str) -> None:
    data = Path(str(metadata.distribution("flashinfer-python").locate_file("flashinfer/data")))
    internal = data / "csrc" / "nv_internal"
    sources = [
        Path(__file__).with_suffix(".cu"),
        *(internal / "cpp" / "common" / f"{name}.cpp" for name in ("stringUtils", "tllmException")),
    ]
    with tempfile.TemporaryDirectory() as blanks:  # hides the header that wants cuBLAS
        blank = Path(blanks, "tensorrt_llm", "kernels", "quantization.cuh")
        blank.parent.mkdir(parents=True)
        blank.touch()
        folders = blanks, internal, internal / "include", data / "include"
        options = [*_OPTIONS.split(), f"-arch={architecture}", "-DENABLE_BF16", "-DENABLE_FP8"]
        options += [f"-I{folder}" for folder in folders]
        subprocess.run(["nvcc", *options, *sources, "-o", library], check=True)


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
        self._launch("dispatch", rank, x, ids, weights)
        return self._workspaces[rank]["rows"]

    def combine(self, rank: int, y: Any, out: Any) -> Any:
        self._launch("combine", rank, y, out)
        return out

    def _launch(self, name: str, rank: int, *tensors: Any) -> None:
        addresses = [
            *(each.data_ptr() for each in tensors),
            torch.cuda.current_stream().cuda_stream,
        ]
        function = getattr(_library(), f"trtllm_{name}")
        if error := function(self._problem, rank, *map(ctypes.c_void_p, addresses)):
            raise RuntimeError(f"TensorRT-LLM's {name} failed with CUDA error {error}")
