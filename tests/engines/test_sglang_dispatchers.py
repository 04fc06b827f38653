"""SGLang's two DeepEP dispatchers on our `deep_ep`, with CPU tensors."""

import sys

import pytest

pytestmark = pytest.mark.frameworks("torch")

JOB = """
import itertools
from unittest import mock

import torch
import torch.distributed as dist
from engine_moe import EXPERTS, HIDDEN, LOCAL, MOST, SIZE, TOP_K, Layer
from engine_moe import dequantized, quantized
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2
from sglang.srt.layers.moe.topk import StandardTopKOutput

SHAPE = dict(
    router_topk=TOP_K, num_experts=EXPERTS, num_local_experts=LOCAL, hidden_size=HIDDEN,
    params_dtype=torch.bfloat16,
)

def dispatch(dispatcher, layer):
    return dispatcher.dispatch(layer.x, StandardTopKOutput(layer.weights, layer.ids.int(), None))

def by_rank(layer, sent):
    ids = torch.where(sent.topk_ids < 0, -1, sent.topk_ids + layer.first)
    return layer.by_rank(sent.hidden_states, sent.hidden_states_scale, ids, sent.topk_weights)

def check_first(layer, is_prefill, dtype, waits_late):
    dispatcher = deepep.DeepEPDispatcher(
        dist.group.WORLD, **SHAPE, async_finish=waits_late, return_recv_hook=waits_late
    )
    dispatcher.set_quant_config({"dispatcher_output_dtype": dtype})
    sent = dispatch(dispatcher, layer)
    assert (sent.hidden_states_scale is not None) == (dtype == "fp8")
    if is_prefill:
        y = by_rank(layer, sent)
    else:
        y = layer.batched(sent.hidden_states, sent.hidden_states_scale, sent.masked_m)
    layer.assert_dense(dispatcher.combine((y, sent.topk_ids, sent.topk_weights)), dtype == "fp8")

def check_second(layer, is_prefill, is_fp8, expands_prefill):
    with deepep_v2.envs.SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND.override(expands_prefill):
        dispatcher = deepep_v2.DeepEPv2Dispatcher(
            dist.group.WORLD, **SHAPE, use_fp8_dispatch=is_fp8
        )
    sent = dispatch(dispatcher, layer)
    assert (sent.hidden_states_scale is not None) == is_fp8
    assert sent.is_expanded == (expands_prefill or not is_prefill)
    if sent.is_expanded:
        rows = dequantized(sent.hidden_states, sent.hidden_states_scale)
        y, start = torch.full(rows.shape, torch.nan, dtype=torch.bfloat16), 0
        for expert, end in enumerate(sent.psum_num_recv_tokens_per_expert.tolist(), layer.first):
            factors = sent.topk_weights[start:end, None] * (expert + 1)
            y[start:end] = rows[start:end] * factors
            start = end + -end % sent.expert_alignment
    else:
        y = by_rank(layer, sent)
    layer.assert_dense(dispatcher.combine(deepep_v2.DeepEPv2CombineInput(y, None)), is_fp8)

def run_rank(rank):
    dist.init_process_group("gloo", f"file://{HERE}/store", rank=rank, world_size=SIZE)
    for is_prefill, dtype in itertools.product((True, False), ("bf16", "fp8")):
        set_is_extend_in_batch(is_prefill)
        for layer in (Layer(rank, MOST - rank, 2), Layer(rank, 3 * rank)):
            for option in (False, True):
                check_first(layer, is_prefill, dtype, option)
                check_second(layer, is_prefill, dtype == "fp8", option)
    report(rank)

# What a server and its GPU would have settled.
with (
    mock.patch("torch.cuda.get_device_properties", **{"return_value.multi_processor_count": 20}),
    mock.patch.object(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
    mock.patch.object(deepep, "sglang_per_token_group_quant_fp8", quantized),
    mock.patch.object(deepep_v2, "sglang_per_token_group_quant_fp8", quantized),
    mock.patch.object(utils, "get_server_args", lambda: None),
    mock.patch.multiple(deepep_v2, _get_allow_hybrid_mode=lambda: True, get_parallel=mock.Mock()),
    torch.inference_mode(),
):
    torch.multiprocessing.start_processes(run_rank, nprocs=SIZE, start_method="fork")
"""


def test_each_dispatcher_gives_the_dense_result(jobs, on_cpu):
    jobs.run(sys.executable, jobs.script(JOB), **on_cpu)
    assert [jobs.read(rank) for rank in range(2)] == [True, True]
