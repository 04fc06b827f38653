"""docs/recipes.md, and the installed engines' recipes in docs/migrating.md, run as they stand."""

import re
import secrets
import sys
from pathlib import Path

import numpy as np
import pytest

from jobs import UNICOMM

pytestmark = [pytest.mark.cpu_only, pytest.mark.frameworks("torch")]

DOCS = Path(__file__).parents[2] / "docs"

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

BEFORE_WEIGHTS = """
import torch

address, servers, server = sys.argv[1], 1, 0
model = torch.nn.Linear(3, 2)
"""
AFTER_SENDING = """
for version in (1, 2):
    weight, bias = version * torch.arange(6.0).view(2, 3), torch.tensor([version, -1.0])
    model.load_state_dict({"weight": weight, "bias": bias})
    send_weights(model)
"""
AFTER_RECEIVING = """
for version in (1, 2):
    receive_weights(model)
    report(version, model(torch.tensor([1.0, 2.0, 3.0])).tolist())
"""


def recipe(page, title):
    """The Python blocks under that heading."""
    section = (DOCS / page).read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def test_hugging_faces_trainer(jobs):
    code = recipe("migrating.md", "Hugging Face's Trainer")[0]
    script = jobs.script(BEFORE_TRAINER + code + AFTER_TRAINER)
    jobs.run(*UNICOMM, "run", "-n", 2, script)
    # Each step takes all four samples, and so halves the distance to their mean.
    expected = 0.75 * np.mean([[n, 2 * n] for n in range(4)], 0)
    for rank in range(2):
        assert jobs.read(rank) == ["unicomm", pytest.approx(expected.tolist())]


@pytest.mark.sizes(2)
@pytest.mark.one_host
def test_long_context(me):
    torch, names = me.kit.module, {}
    exec(*recipe("recipes.md", "Long context"), names)
    q, k, v, grad = (me.tensor(me.random((2, heads, 6, 5), "float64")) for heads in (4, 2, 2, 4))
    whole = [tensor.requires_grad_() for tensor in (q, k, v)]
    scores = q @ k.repeat_interleave(2, 1).mT / 5**0.5 + torch.full((6, 6), -torch.inf).triu(1)
    dense = scores.softmax(-1) @ v.repeat_interleave(2, 1)
    expected = [dense, *torch.autograd.grad(dense, whole, grad)]

    def mine(tensor):
        return tensor.detach().chunk(2, 2)[me.rank]

    shares = [mine(tensor).requires_grad_() for tensor in whole]
    y = names["attention"](*shares, me.group)
    got = [y, *torch.autograd.grad(y, shares, mine(grad))]
    torch.testing.assert_close(got, [*map(mine, expected)], rtol=0, atol=1e-12)


def test_sending_weights_to_an_inference_job(jobs):
    sending, receiving = recipe("recipes.md", "Send weights to an inference job")
    scripts = [
        jobs.script(BEFORE_WEIGHTS + sending + AFTER_SENDING, "trainer.py"),
        jobs.script(BEFORE_WEIGHTS + receiving + AFTER_RECEIVING, "server.py"),
    ]
    address = f"local://{secrets.token_hex(8)}"
    for process in [jobs.start(sys.executable, script, address) for script in scripts]:
        jobs.finish(process)
    for version in (1, 2):
        expected = version * np.arange(6).reshape(2, 3) @ [1, 2, 3] + [version, -1]
        assert jobs.read(version) == expected.tolist()
