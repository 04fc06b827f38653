"""vLLM's three DeepEP managers and dispatchers on our `deep_ep`, with CPU tensors."""

import sys

import pytest

pytestmark = pytest.mark.frameworks("torch")

JOB = """
from unittest import mock

import torch
from engine_moe import EXPERTS, HIDDEN, LOCAL, MOST, SIZE, TOP_K, Layer, quantized
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll, deepep_v2
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions

PLAIN = FusedMoEQuantConfig.make()
BLOCK_FP8 = FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])

def exchange(dispatcher, layer, is_async, quant=PLAIN):
    given = layer.x, layer.weights, layer.ids, EXPERTS, None, False, quant
    prepared = finish(dispatcher.prepare_async(*given)) if is_async else dispatcher.prepare(*given)
    rows, scales, counts, ids, weights = prepared
    assert (scales is not None) == (quant is BLOCK_FP8)
    if ids is None:
        y = layer.batched(rows, scales, counts.expert_num_tokens)
        reduction = reductions.TopKWeightAndReduceDelegate()
    else:
        y = layer.by_rank(rows, scales, ids, weights)
        reduction = reductions.TopKWeightAndReduceNoOP()
    given = (out := torch.empty_like(layer.x)), y, layer.weights, layer.ids, False, reduction
    finish(dispatcher.finalize_async(*given)) if is_async else dispatcher.finalize(*given)
    layer.assert_dense(out, quant is BLOCK_FP8)

def finish(steps):
    return [step() for step in (steps if isinstance(steps, tuple) else [steps])][-1]

def run_rank(rank):
    parallel_state.init_distributed_environment(SIZE, rank, f"file://{HERE}/store", 0, "gloo")
    group = parallel_state.get_world_group().cpu_group
    managers = high, low, elastic = (
        all2all.DeepEPHTAll2AllManager(group),
        all2all.DeepEPLLAll2AllManager(group),
        all2all.DeepEPV2All2AllManager(group),
    )
    normal = deepep_ht.DeepEPHTPrepareAndFinalize(high.get_handle({}), SIZE, SIZE, rank * LOCAL)
    buffer = low.get_handle(dict(
        max_num_tokens_per_dp_rank=MOST, token_hidden_size=HIDDEN, num_ep_ranks=SIZE,
        num_global_experts=EXPERTS, num_local_experts=LOCAL,
    ))
    batched, fp8 = (deepep_ll.DeepEPLLPrepareAndFinalize(buffer, MOST, SIZE, f) for f in (0, 1))
    buffer = elastic.get_handle(dict(
        num_max_tokens_per_rank=MOST, hidden=HIDDEN, num_topk=TOP_K, use_fp8_dispatch=False
    ))
    shape = buffer, SIZE, SIZE, rank * LOCAL, EXPERTS, TOP_K
    fixed = deepep_v2.DeepEPV2PrepareAndFinalize(*shape)
    expanded = deepep_v2.DeepEPV2PrepareAndFinalize(*shape, do_expand=True, expert_alignment=4)
    # Looking ids up, as for round-robin placement, turns each -1 into the last expert.
    batched.global_to_physical = torch.arange(EXPERTS)
    for is_async in (False, True):
        for quant in (PLAIN, BLOCK_FP8):
            exchange(fixed, Layer(rank, MOST - rank, 2), is_async, quant)
            exchange(expanded, Layer(rank, MOST - rank, 2), is_async, quant)
        for layer in (Layer(rank, MOST - rank, 2), Layer(rank, 3 * rank)):
            exchange(normal, layer, is_async)
            exchange(normal, layer, is_async, BLOCK_FP8)
            exchange(batched, layer, is_async)
            exchange(fp8, layer, is_async, BLOCK_FP8)
    for manager in managers:
        manager.destroy()
    report(rank)

def global_ids(ids, ends, first, experts):
    '''In the place of a Triton kernel.'''
    is_used = (ids >= 0) & (torch.arange(len(ids))[:, None] < ends[-1])
    return torch.where(is_used, ids + first, -1)

def quantize(x, scale, quant_dtype, **options):
    return quantized(x) if quant_dtype else (x, None)

config = mock.Mock()
config.parallel_config.configure_mock(enable_fault_tolerance=False, all2all_timeout_seconds=60)
with (
    mock.patch.object(deepep_ht, "moe_kernel_quantize_input", quantize),
    mock.patch.object(deepep_v2, "moe_kernel_quantize_input", quantize),
    mock.patch.object(deepep_v2, "_globalize_recv_topk_idx", global_ids),
    mock.patch.object(all2all, "get_current_vllm_config", lambda: config),
    mock.patch.object(all2all.DeepEPV2All2AllManager, "_check_gin_support"),  # asks a GPU
    mock.patch.multiple(parallel_state, get_dp_group=mock.Mock(), get_tp_group=mock.Mock()),
    torch.inference_mode(),
):
    torch.multiprocessing.start_processes(run_rank, nprocs=SIZE, start_method="fork")
"""


def test_each_dispatcher_gives_the_dense_result(jobs, on_cpu):
    jobs.run(sys.executable, jobs.script(JOB), **on_cpu)
    assert [jobs.read(rank) for rank in range(2)] == [True, True]
