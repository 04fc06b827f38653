"""Starts the ranks that measure, for each device."""

from __future__ import annotations

import os
import sys

from ..processes import Process, launch, supervise

_RANK = (sys.executable, "-m", f"{__package__}.rank")


def run(ranks: int, on_cpu: bool, gpus: int) -> int:
    """Returns the exit status."""
    status = launch([*_RANK, "cpu"], ranks) if on_cpu else 0
    if gpus and status < 128:  # not after Ctrl-C
        status = _tune_cuda(ranks, gpus) or status
    return status


def _tune_cuda(ranks: int, gpus: int) -> int:
    if gpus >= ranks:
        return launch([*_RANK, "cuda"], ranks)
    # NCCL refuses ranks that share a GPU, and OneGpu needs a queue for each stream.
    environment = {**os.environ, "UNICOMM_BACKENDS": "cuda", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    return supervise([Process("the GPU's process", [*_RANK, "threads", str(ranks)], environment)])
