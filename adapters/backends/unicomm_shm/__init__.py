"""The `shm` backend, for CPU tensors of ranks on one host, and the CPU kernels."""

from __future__ import annotations

from unicomm.plugin import Backend, Implementation, KernelsLoader, hookimpl

from . import _backend
from ._kernels import CpuKernels


@hookimpl
def unicomm_backends() -> list[Backend]:
    return [_backend.Shm()]


@hookimpl
def unicomm_implementations() -> list[Implementation]:
    return _backend.IMPLEMENTATIONS


@hookimpl
def unicomm_kernels() -> list[KernelsLoader]:
    return [KernelsLoader("cpu", CpuKernels)]
