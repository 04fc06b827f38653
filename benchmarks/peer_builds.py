"""Builds a peer's CUDA source from its Python package, once, into the user's cache."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

_OPTIONS = "-O3 -w -shared -Xcompiler -fPIC --expt-relaxed-constexpr"

#: Takes the library's path and the GPU's architecture, such as "sm_90".
Builder = Callable[[Path, str], None]


def load(name: str, build: Builder) -> ctypes.CDLL:
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "unicomm")
    library = cache / f"{name}-{architecture}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        build(library, architecture)
    return ctypes.CDLL(str(library))


def folder_of(package: str, path: str) -> Path:
    return Path(str(metadata.distribution(package).locate_file(path)))


def nvcc(library: Path, architecture: str, *arguments: str | Path) -> None:
    command = ["nvcc", *_OPTIONS.split(), f"-arch={architecture}", *arguments, "-o", library]
    subprocess.run(command, check=True)


def nvcc_with_trtllm(library: Path, architecture: str, source: Path, hidden: str) -> None:
    """Against TensorRT-LLM's sources in flashinfer. `hidden` is a header that would need cuBLAS."""
    data = folder_of("flashinfer-python", "flashinfer/data")
    internal = data / "csrc" / "nv_internal"
    common = [internal / f"cpp/common/{name}.cpp" for name in ("stringUtils", "tllmException")]
    options = "-std=c++17", "-DENABLE_BF16", "-DENABLE_FP8"
    with tempfile.TemporaryDirectory() as blanks:
        blank = Path(blanks, "tensorrt_llm", hidden)
        blank.parent.mkdir(parents=True)
        blank.touch()
        includes = [f"-I{at}" for at in (blanks, internal, internal / "include", data / "include")]
        nvcc(library, architecture, *options, *includes, source, *common)


def launch(function: Callable[..., int], *arguments: object) -> None:
    """Passes tensors as addresses, and the current stream last."""
    raw = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments]
    if error := function(*raw, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)):
        raise RuntimeError(f"a peer's launch failed with CUDA error {error}")
