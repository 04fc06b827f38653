import os
import threading

import pytest

# Ranks that are threads need a queue for each stream, and CUDA reads this when it starts. It stays
# out of `os.environ`, so that ranks that are processes have the default, as users' ranks do.
# An H200 holds 36 such processes. With 32 queues each, an H100 ran out of contexts at about 16.
os.putenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module", params=[2, 3, 8], ids="W{}".format)
def ranks(request):
    """As threads on the cuda backend."""
    from unicomm._tools.one_gpu import OneGpu

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNICOMM_BACKENDS", "cuda")
        with OneGpu(request.param, timeout=10) as ranks:
            yield ranks


@pytest.fixture(autouse="MEMCHECK" in os.environ)
def moe_launches_in_step(torch, monkeypatch):
    """Under memcheck a launch may block, and meanwhile no other thread can allocate or load."""
    from unicomm_cuda._launch import FittedLaunch

    launch, barriers = FittedLaunch.__call__, {}

    def launch_in_step(self, *arguments):
        if torch.cuda.is_current_stream_capturing():
            return launch(self, *arguments)
        size = self._peers.size
        barrier = barriers.setdefault(size, threading.Barrier(size, timeout=60))
        barrier.wait()
        launch(self, *arguments)
        torch.cuda.current_stream().synchronize()
        barrier.wait()

    monkeypatch.setattr(FittedLaunch, "__call__", launch_in_step)
