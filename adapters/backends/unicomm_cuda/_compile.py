"""Builds kernel modules with NVRTC, and keeps them in cuda.core's cache on disk."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from importlib import resources

from cuda.core import Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache

from _unicomm_shared.gpu.driver import CudaError
from unicomm.plugin import DType, reraise_interrupt


def element_macros(dtype: DType) -> dict[str, object]:
    is_float = int("float" in dtype.name)
    return {"ELEMENT": dtype.name, "ELEMENT_BYTES": dtype.itemsize, "IS_FLOAT": is_float}


def compile_module(name: str, macros: Mapping[str, object], architecture: str) -> bytes:
    """The cubin of `kernels/cuda/<name>.cu`."""
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return _compile(f"{name}.cu", defines + _source(f"{name}.cu", set()), architecture)


@functools.cache
def compile_problem(architecture: str) -> str | None:
    """Why NVRTC cannot compile anything for it, as when the GPU is newer than NVRTC."""
    try:
        _compile("empty.cu", "__global__ void empty() {}", architecture)
    except CudaError as error:
        return " ".join(str(error).split())
    return None


def _compile(file: str, source: str, architecture: str) -> bytes:
    options = ProgramOptions(name=file, arch=architecture, std="c++17", fma=False)
    try:
        cache = FileStreamProgramCache()
    except OSError as error:  # a read-only home only costs the time to compile again
        reraise_interrupt(error)
        cache = None
    try:
        return bytes(Program(source, "c++", options).compile("cubin", cache=cache).code)
    except Exception as error:  # cuda.core 1.2 does not export the classes of its errors
        reraise_interrupt(error)
        raise CudaError(f"NVRTC cannot compile {file} for {architecture}: {error}") from error


def _source(file: str, included: set[str]) -> str:
    """A file with its includes written out, so that the cache sees a change in any of them."""
    if file in included:
        return ""
    included.add(file)
    text = (resources.files(__package__) / "sources" / file).read_text(encoding="utf-8")
    text = text.replace("#pragma once", "")
    return re.sub(r'#include "(.+)"', lambda include: _source(include[1], included), text)
