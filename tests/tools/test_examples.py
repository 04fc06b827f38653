from pathlib import Path

import numpy as np
import pytest

from jobs import UNICOMM

pytestmark = pytest.mark.cpu_only

TRAIN = Path(__file__).parents[2] / "examples" / "moe_transformer" / "train.py"


def train(jobs, *options, ranks=4):
    """Rows of the step, the loss on the ranks and the loss on one process."""
    out = jobs.finish(jobs.start(*UNICOMM, "run", "-n", ranks, TRAIN, *options), seconds=600).out
    assert "The runs match." in out
    rows = [line.split() for line in out.splitlines()]
    return np.array([row for row in rows if row and row[0].isdigit()], float)


@pytest.mark.frameworks("mixed")
def test_the_moe_transformer_learns_alike_in_every_framework(jobs):
    torch = train(jobs, "--framework", "torch", "--save", "half.npz")
    paddle = train(jobs, "--framework", "paddle", "--steps", 40)
    resume = "--resume", "half.npz", "--steps", 140
    resumed = train(jobs, "--framework", "paddle", *resume, ranks=2)
    mixed = train(jobs, "--framework", "mixed", "--steps", 20)
    assert torch[-1, 0] == 200
    assert torch[-1, 1] < torch[0, 1] / 2
    np.testing.assert_allclose(torch[:, 1], torch[:, 2], rtol=1e-4)
    np.testing.assert_allclose(paddle, torch[:3], rtol=1e-4)
    np.testing.assert_allclose(mixed, torch[:2], rtol=1e-4)
    np.testing.assert_allclose(resumed, torch[6:8], rtol=1e-4)


def test_the_moe_transformer_asks_for_four_ranks(jobs):
    assert "needs 4 ranks, not 1" in jobs.run(*UNICOMM, "run", "-n", 1, TRAIN, status=2).err


@pytest.mark.frameworks("torch", "paddle")
def test_the_overlapped_moe_block_matches_the_dense_one(jobs, framework):
    block = TRAIN.parents[1] / "moe_overlap" / "block.py"
    assert "match" in jobs.run(*UNICOMM, "run", "-n", 2, block, "--framework", framework).out
