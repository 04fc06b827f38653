"""examples/megatron, which checks each DeepEP dispatcher against `alltoall` on NCCL."""

import sys
from pathlib import Path

import pytest

from jobs import free_port

pytestmark = [pytest.mark.gpu, pytest.mark.one_host]

TRAIN = Path(__file__).parents[2] / "examples" / "megatron" / "train.py"


def test_megatron_trains_through_deep_ep_as_through_nccl(jobs):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "UNICOMM_TIMEOUT": 60}
    ranks = [jobs.start(sys.executable, TRAIN, RANK=r, LOCAL_RANK=r, **job) for r in range(2)]
    first, _ = [jobs.finish(process) for process in ranks]
    print(first.out)
    lines = dict(line.strip().partition(": ")[::2] for line in first.out.splitlines())
    for dispatcher in ("alltoall", "deepep", "deepepv2"):
        start, *_, end = map(float, lines[dispatcher].split())
        assert end < start - 0.5
