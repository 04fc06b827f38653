"""The functions behind torchtitan's DeepEP dispatcher on our `deep_ep`, with CPU tensors."""

import sys

import pytest

pytestmark = pytest.mark.frameworks("torch")

JOB = """
import importlib.util

import torch
import torch.distributed as dist
from engine_moe import EXPERTS, HIDDEN, LOCAL, MOST, SIZE, TOP_K, Layer

# The packages above it import the whole trainer.
(folder,) = importlib.util.find_spec("torchtitan").submodule_search_locations
sys.path.append(f"{folder}/distributed/deepep")
import deepep

deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")

def forward(layer, most, for_graphs):
    deepep.get_buffer(dist.group.WORLD, hidden=HIDDEN, num_max_tokens_per_rank=most, num_topk=TOP_K)
    rows, counts, scores, state = deepep.dispatch_tokens(
        layer.x, layer.ids, layer.weights, LOCAL, EXPERTS, num_tokens_per_rank=most,
        remat_region_name="dispatch", recompute=False, cuda_graph_compatible=for_graphs,
    )
    numbers = torch.arange(layer.first + 1, layer.first + LOCAL + 1).repeat_interleave(counts)
    factors = torch.nn.functional.pad(numbers, (0, len(rows) - len(numbers))) * scores
    total = deepep.combine_tokens((rows * factors[:, None]).bfloat16(), state)
    deepep.sync_combine()
    layer.assert_dense(total.detach())
    return total

def run_rank(rank):
    dist.init_process_group("gloo", f"file://{HERE}/store", rank=rank, world_size=SIZE)
    for most in (MOST, 4 * MOST):  # the second needs a new buffer
        layer = Layer(rank, most, 2)
        with torch.no_grad():
            forward(layer, most, True)
        x, weights = layer.x.requires_grad_(), layer.weights.requires_grad_()
        forward(layer, most, False).sum().backward()
        numbers, close = layer.ids + 1.0, torch.testing.assert_close
        factors = (weights * numbers).sum(1, keepdim=True)
        close(x.grad.float(), factors.expand_as(x), rtol=0.02, atol=0)
        close(weights.grad, x.float().sum(1, keepdim=True) * numbers, rtol=0.02, atol=0.01)
    report(rank)

torch.multiprocessing.start_processes(run_rank, nprocs=SIZE, start_method="fork")
"""


def test_results_and_gradients_are_the_dense_ones(jobs, on_cpu):
    jobs.run(sys.executable, jobs.script(JOB), **on_cpu)
    assert [jobs.read(rank) for rank in range(2)] == [True, True]
