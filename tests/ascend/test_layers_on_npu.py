"""The parallel layers on an NPU."""

from unittest import mock

import pytest

import unicomm as uc


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_new_experts_are_seeded_apart_on_the_device(me):
    import torch

    from unicomm_torch.nn import ExpertParallelMoE

    class Expert(torch.nn.Identity):
        def __init__(self):
            self.seed = torch.npu.initial_seed()
            super().__init__()

    torch.manual_seed(7)
    # The stand-in has no random kernels.
    with mock.patch.object(torch.nn.init, "uniform_"):
        layer = ExpertParallelMoE(4, 4, 1, Expert, group=me.group, device="npu")
    mine = torch.tensor([expert.seed for expert in layer.experts.values()])
    assert len({*uc.all_gather(mine, group=me.group).tolist()}) == 4
    assert torch.npu.initial_seed() == 7
