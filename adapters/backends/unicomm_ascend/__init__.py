"""The `hccl` backend for Ascend NPUs, and the vendor's fused ops on top of it.

No hardware has confirmed these points. They rest on the vendor's documents, or on our reading:

- Waiting for an event reports the failure of earlier work on its stream.
- A graph may hold a copy to pinned host memory. The vendor's sample shows only one from it.
- The fused ops accept the name of a communicator from the C API, and can be captured.
- Within an expert, the MoE ops v2 sort rows by source rank and token. The combine sums in float32.
- v2 accepts a `global_bs` that changes between calls, though the manual wants one for all layers.
- CANN 9.0 is the first to take A2 groups below 16 ranks in v2. Its source of November 2025 refused
  them, and the later manual, which allows them, names no version.
- `npu_grouped_matmul` can cut the inner dimension, and its groups may end before the rows do.
  Recent manuals allow both, and older ones neither.
- The MXFP8 ops take `b`'s scales as a transposed view, and the base ops work on the 950DT.
- CANN has a kernel for each ordinary op and dtype that unicomm uses, except float64 arithmetic.
"""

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
