"""The recipes of docs/migrating.md whose engines are installed, run as they stand there."""

import re
from pathlib import Path

import numpy as np
import pytest

from jobs import UNICOMM

pytestmark = [pytest.mark.cpu_only, pytest.mark.frameworks("torch")]

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()

BEFORE_TRAINER = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return {"loss": (self.weight - x).square().mean()}

model, dataset = Model(), [{"x": torch.tensor([n, 2.0 * n])} for n in range(4)]
settings = dict(
    use_cpu=True, per_device_train_batch_size=2, max_steps=2, save_strategy="no", optim="sgd",
    learning_rate=0.5, lr_scheduler_type="constant", max_grad_norm=0,
)
"""
AFTER_TRAINER = """
report(dist.get_rank(), [dist.get_backend(), model.weight.tolist()])
dist.destroy_process_group()
"""


def recipe(title):
    return re.search(rf"^## {title}\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)[1]


def test_hugging_faces_trainer(jobs):
    script = jobs.script(BEFORE_TRAINER + recipe("Hugging Face's Trainer") + AFTER_TRAINER)
    jobs.run(*UNICOMM, "run", "-n", 2, script)
    # Each step takes all four samples, and so halves the distance to their mean.
    expected = 0.75 * np.mean([[n, 2 * n] for n in range(4)], 0)
    for rank in range(2):
        assert jobs.read(rank) == ["unicomm", pytest.approx(expected.tolist())]
