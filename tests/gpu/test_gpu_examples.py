"""The examples that train a MoE model, each of which checks itself against a reference."""

import sys
from pathlib import Path

import pytest

from jobs import UNICOMM, free_port

pytestmark = [pytest.mark.gpu, pytest.mark.one_host, pytest.mark.not_on_nccl]

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_moe_transformer_trains_as_one_process_does(jobs):
    train = EXAMPLES / "moe_transformer" / "train.py"
    process = jobs.start(*UNICOMM, "run", "-n", 4, train, "--cuda", "--steps", 4)
    assert "The runs match." in jobs.finish(process).out


def test_megatron_trains_through_deep_ep_as_through_nccl(jobs):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "UNICOMM_TIMEOUT": 60}
    train = EXAMPLES / "megatron" / "train.py"
    ranks = [jobs.start(sys.executable, train, RANK=r, LOCAL_RANK=r, **job) for r in range(2)]
    first, _ = [jobs.finish(process) for process in ranks]
    print(first.out)
    lines = dict(line.strip().partition(": ")[::2] for line in first.out.splitlines())
    for dispatcher in ("alltoall", "deepep", "deepepv2"):
        start, *_, end = map(float, lines[dispatcher].split())
        assert end < start - 0.5
