"""The methods of the vLLM plugin's communicators in a CUDA graph. They need no vLLM."""

import importlib.util
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.frameworks("torch"), pytest.mark.sizes(2)]

SOURCE = str(Path(__file__).parents[2] / "adapters/dropins/vllm/unicomm_vllm/_collectives.py")


@pytest.mark.one_host
def test_a_captured_decode_step_follows_its_input(me):
    import torch

    spec = importlib.util.spec_from_file_location("collectives", SOURCE)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    communicator = module.Collectives()
    communicator.group = me.group
    x = torch.zeros(4, 64, device="cuda")

    def step():
        share = communicator.reduce_scatterv(communicator.all_reduce(x), 0, [2, 2])
        return communicator.all_gather(share)

    with torch.inference_mode():
        step()
        graph = torch.cuda.CUDAGraph()
        with me.group.capturing(), torch.cuda.graph(graph):
            result = step()
    for _ in range(3):
        parts = me.each([4, 64])
        x.copy_(me.mine(parts))
        graph.replay()
        total = 2 * (parts[0] + parts[1])
        me.assert_same(result, total.reshape(2, 2, 64).transpose(1, 0, 2).reshape(2, 128))
