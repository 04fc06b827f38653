"""SGLang's custom all-reduce, built from its package and apache-tvm-ffi."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from peer_builds import folder_of, launch, load, nvcc

_ONE_SHOT_PUSH, _TWO_SHOT_PUSH, _ONE_SHOT_PULL, _TWO_SHOT_PULL = range(4)
_SLOTS_AT = 64 << 10


def build(library: Path, architecture: str) -> None:
    jit, ffi = folder_of("sglang", "sglang/kernels/jit"), folder_of("apache-tvm-ffi", "tvm_ffi")
    folders = jit / "include", jit / "csrc", ffi / "include"
    options = "-std=c++20", f"-DSGL_CUDA_ARCH={architecture.removeprefix('sm_')}0"
    source = Path(__file__).with_suffix(".cu")
    nvcc(library, architecture, *options, *(f"-I{folder}" for folder in folders), source)


@functools.cache
def _library() -> ctypes.CDLL:
    ctypes.CDLL(str(folder_of("apache-tvm-ffi", "tvm_ffi/lib/libtvm_ffi.so")), ctypes.RTLD_GLOBAL)
    return load("all-reduce-sglang", build)


def forms(blocks: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Callable[[int], Any]]:
    """Each of its kernels, as a function that runs it for a rank and returns the result."""
    size, nbytes = len(inputs), inputs[0].nbytes
    table = torch.tensor([x.data_ptr() for x in inputs], device="cuda")

    def with_own_scratch(form: int) -> Callable[[int], Any]:
        slots = 2 * size * nbytes if form in (_ONE_SHOT_PUSH, _TWO_SHOT_PUSH) else 0
        scratch = torch.zeros(size, _SLOTS_AT + slots, dtype=torch.uint8, device="cuda")
        words = size, blocks, nbytes // 16, *(row.data_ptr() for row in scratch)
        problem = (ctypes.c_int64 * 11)(*words)

        def call(rank: int, keep: Any = scratch) -> Any:
            out = (inputs if form == _TWO_SHOT_PULL else outputs)[rank]
            launch(_library().sglang_all_reduce, problem, form, rank, inputs[rank], table, out)
            return out

        return call

    return [*map(with_own_scratch, range(4))]
