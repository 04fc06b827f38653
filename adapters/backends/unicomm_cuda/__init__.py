"""The `cuda` backend, with unicomm's own kernels over peer memory, and the local CUDA kernels."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from _unicomm_shared.gpu.probe import cuda_problem
from unicomm import UnsupportedError
from unicomm.plugin import (
    Backend,
    Connection,
    Device,
    Framework,
    FrameworkKernels,
    Implementation,
    Kernels,
    KernelsLoader,
    Peers,
    hookimpl,
)

from ._unmapped import build_on_arena

#: The first that lists a module's kernels, so that all can be loaded at once.
_OLDEST_DRIVER = 12, 4

# CUDA's Python packages are optional and slow to import, so modules that need them load late.


class Cuda(Backend):
    name = "cuda"
    device_type = "cuda"

    def unavailable(self) -> str | None:
        return cuda_problem() or _old_driver() or _no_gpu_has_kernels()

    def describe_hardware(self) -> dict[str, str]:
        from ._topology import describe_links

        return {"nvlink": describe_links()}

    def unfit(self, peers: Peers) -> str | None:
        return "the ranks are on several hosts" if any(peers.hosts) else None

    def connect(self, peers: Peers, device: Device) -> Connection:
        from ._connect import connect

        return connect(peers, device)


def _old_driver() -> str | None:
    from cuda.bindings import driver

    major, rest = divmod(driver.cuDriverGetVersion()[1], 1000)
    if (found := (major, rest // 10)) >= _OLDEST_DRIVER:
        return None
    return "its kernels need a driver for CUDA {}.{}, not {}.{}".format(*_OLDEST_DRIVER, *found)


def _no_gpu_has_kernels() -> str | None:
    """If only some GPUs have none, a group on one of them finds that out as it connects."""
    from _unicomm_shared.gpu.driver import capabilities

    from ._compile import compile_problem

    problems = [compile_problem(f"sm_{capability}") for capability in capabilities()]
    return problems[0] if problems and all(problems) else None


def _load_kernels(framework: Framework, device: Device) -> Kernels:
    if problem := cuda_problem():
        raise UnsupportedError(f"CUDA kernels are unavailable: {problem}")
    from _unicomm_shared.gpu.driver import gpu

    from ._compile import compile_problem
    from ._kernels import CudaKernels

    if _old_driver() or compile_problem(f"sm_{gpu(device.ordinal).capability}"):
        return FrameworkKernels(framework, device)
    return CudaKernels(framework, device)


@hookimpl
def unicomm_backends() -> list[Backend]:
    return [Cuda()]


@hookimpl
def unicomm_implementations() -> list[Implementation]:
    from . import _choices, _fused_choices

    offered = *_choices.IMPLEMENTATIONS, *_fused_choices.IMPLEMENTATIONS
    return [replace(each, build=partial(build_on_arena, each.build)) for each in offered]


@hookimpl
def unicomm_kernels() -> list[KernelsLoader]:
    return [KernelsLoader("cuda", _load_kernels)]
