"""Builds kernel modules with NVRTC, and keeps them in cuda.core's cache on disk."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib import resources

from cuda.core import Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache

from unicomm.plugin import DType, reraise_interrupt


def element_macros(dtype: DType) -> dict[str, object]:
    is_float = int("float" in dtype.name)
    return {"ELEMENT": dtype.name, "ELEMENT_BYTES": dtype.itemsize, "IS_FLOAT": is_float}


def compile_module(name: str, macros: Mapping[str, object], architecture: str) -> bytes:
    """The cubin of `kernels/cuda/<name>.cu`."""
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    options = ProgramOptions(name=f"{name}.cu", arch=architecture, std="c++17", fma=False)
    program = Program(defines + _source(f"{name}.cu", set()), "c++", options)
    try:
        cache = FileStreamProgramCache()
    except OSError as error:  # a read-only home only costs the time to compile again
        reraise_interrupt(error)
        cache = None
    return bytes(program.compile("cubin", cache=cache).code)


def _source(file: str, included: set[str]) -> str:
    """A file with its includes written out, so that the cache sees a change in any of them."""
    if file in included:
        return ""
    included.add(file)
    text = (resources.files(__package__) / "sources" / file).read_text(encoding="utf-8")
    text = text.replace("#pragma once", "")
    return re.sub(r'#include "(.+)"', lambda include: _source(include[1], included), text)
