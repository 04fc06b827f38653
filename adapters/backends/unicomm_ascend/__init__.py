"""The `hccl` backend for Ascend NPUs, and the vendor's fused ops on top of it."""

from __future__ import annotations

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

from . import _calls, _cann, _matmul, _memory, _moe
from ._communicator import Communicator


class Hccl(Backend):
    name = "hccl"
    device_type = "npu"

    def unavailable(self) -> str | None:
        return _cann.problem() or _memory.paddle_problem()

    def connect(self, peers: Peers, device: Device) -> Connection:
        return Communicator(peers, device)


def _load_kernels(framework: Framework, device: Device) -> Kernels:
    if framework.name != "torch":
        return FrameworkKernels(framework, device)
    from ._kernels import TorchNpuKernels

    return TorchNpuKernels(framework, device)


@hookimpl
def unicomm_kernels() -> list[KernelsLoader]:
    return [KernelsLoader("npu", _load_kernels)]


@hookimpl
def unicomm_backends() -> list[Backend]:
    return [Hccl()]


@hookimpl
def unicomm_implementations() -> list[Implementation]:
    return [*_calls.IMPLEMENTATIONS, *_matmul.IMPLEMENTATIONS, *_moe.IMPLEMENTATIONS]
