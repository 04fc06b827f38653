import os

import pytest

# Ranks that are threads need a queue for each stream, and CUDA reads this when it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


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
