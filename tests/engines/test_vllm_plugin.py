"""The plugin under vLLM's own group coordinator, on CPU tensors.

Importing vLLM takes most of the time, so one job does it once, and then forks its ranks.
"""

import sys

import pytest

pytestmark = pytest.mark.frameworks("torch")

JOB = """
from unittest import mock

import flashinfer_stand_in
import torch
from torch.testing import assert_close
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import cpu_communicator, cuda_communicator
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.worker import ubatching  # a rank's all-reduce would import it

SIZE = 3

def part(rank, *shape):
    return torch.arange(np.prod(shape), dtype=torch.float32).reshape(shape) + 100 * rank

def check_collectives(tp):
    rank, communicator, sizes = tp.rank_in_group, tp.device_communicator, [1, 0, 5]
    parts = [part(peer, 6, 3) for peer in range(SIZE)]
    x, total, uneven = parts[rank], sum(parts), [p[:n] for p, n in zip(parts, sizes)]
    before = communicator.group._owner.monitor.calls

    assert_close(tp.all_reduce(x), total)
    assert_close(x, part(rank, 6, 3))  # vLLM's operator promises to leave its input alone
    assert_close(tp.all_gather(x), torch.cat(parts, -1))
    assert_close(tp.all_gather(x.t(), 0), torch.cat([p.t() for p in parts]))
    assert_close(tp.reduce_scatter(x), total.chunk(SIZE, -1)[rank])
    assert_close(tp.all_gatherv(x), torch.cat(parts))
    both = tp.all_gatherv([uneven[rank], uneven[rank].int()], sizes=sizes)
    assert_close(both, [torch.cat(uneven), torch.cat(uneven).int()])
    share = total.split(sizes)[rank]
    assert_close(tp.reduce_scatterv(x, 0, sizes), share)
    assert tp.reduce_scatterv_into_output(x, out := torch.empty_like(share), 0, sizes) is out
    assert_close(out, share)
    assert_close(communicator.all_to_all_single(x), torch.cat([p.chunk(SIZE)[rank] for p in parts]))
    arrived = communicator.all_to_all_single(x, [sizes[rank]] * SIZE, sizes)
    assert_close(arrived, torch.cat([p.split(sizes)[rank] for p in parts]))
    assert_close(tp.gather(x, dst=1), torch.cat(parts, -1) if rank == 1 else None)
    assert communicator.broadcast(mine := x.clone(), src=2) is mine
    assert_close(mine, parts[2])
    assert communicator.group._owner.monitor.calls == before + 13
    assert_close(tp.all_reduce(x.t()), total.t(), check_stride=True)  # as vLLM tells the compiler

    tp.send(x)
    assert_close(tp.recv(x.shape, x.dtype), parts[rank - 1])
    tp.send(x, dst=(rank - 1) % SIZE)
    assert_close(tp.recv(x.shape, x.dtype, src=(rank + 1) % SIZE), parts[(rank + 1) % SIZE])

def check_capture(tp):
    '''With no GPU, only the streams are stand-ins.'''
    with mock.patch("torch.cuda.current_stream"), mock.patch("torch.cuda.stream"):
        with tp.graph_capture(parallel_state.GraphCaptureContext(mock.Mock())):
            assert tp.all_reduce(torch.ones(1)).item() == SIZE
            assert tp.device_communicator.group._owner.planner.peers.notes_graphs

def check_fused_norm(tp):
    '''vLLM's operator, which its compiler pass and its hand-fused models call.'''
    patterns, parts = flashinfer_stand_in.PATTERNS, [part(peer, 4, 32) / 64 for peer in range(SIZE)]
    weight, residual, scale = torch.linspace(-1, 1, 32), part(-1, 4, 32) / 8, torch.tensor([0.01])
    h = sum(parts) + residual
    normed = torch.nn.functional.rms_norm(h, [32], weight + 1, 1e-5)

    def fused(pattern, **results):
        x, kept = parts[tp.rank_in_group].clone(), residual.clone()
        with mock.patch.object(parallel_state, "_TP", tp):
            torch.ops.vllm.flashinfer_trtllm_fused_allreduce_norm(
                x, kept, weight, 1e-5, SIZE, True, True, 64, pattern, weight_bias=1.0, **results
            )
        return x, kept

    assert_close(fused(patterns.kARResidualRMSNorm), (normed, h))
    apart = torch.empty(4, 32)
    assert_close(fused(patterns.kARResidualRMSNorm, norm_out=apart), (h, residual))
    assert_close(apart, normed)
    data = torch.empty(4, 32, dtype=torch.float8_e4m3fn)
    _, kept = fused(patterns.kARResidualRMSNormFP8Quant, quant_out=data, scale_factor=scale)
    assert_close(kept, h)
    assert_close(data.float() * scale, normed, rtol=0.07, atol=1e-3)
    outputs = dict(quant_out=data.view(torch.uint8), scale_out=data.clone(), scale_factor=scale)
    fused(patterns.kARResidualRMSNormFP4Quant, **outputs)
    assert_close(flashinfer_stand_in.quantize_fp4.call_args.args[0], normed)
    assert flashinfer_stand_in.quantize_fp4.call_args.kwargs["output_scale"].dtype == torch.int32
    assert "pattern 7" in caught(lambda: fused(7))["text"]
    assert not (flashinfer_stand_in.create.called or flashinfer_stand_in.fuse.called)
    tp.device_communicator.suspend()
    tp.device_communicator.resume()

    comm, stranger = sys.modules["flashinfer.comm"], mock.Mock()
    workspace = comm.create_allreduce_fusion_workspace(backend="mnnvl", group=stranger)
    comm.allreduce_fusion(input=h, workspace=workspace, pattern=1)
    flashinfer_stand_in.fuse.assert_called_once_with(h, flashinfer_stand_in.create.return_value, 1)

def check_settings():
    ours = current_platform.get_device_communicator_cls()
    with mock.patch.object(parallel_state, "_ENABLE_CUSTOM_ALL_REDUCE", False):
        assert current_platform.get_device_communicator_cls() != ours
    with mock.patch("vllm.config.vllm._current_vllm_config") as config:
        config.parallel_config.enable_elastic_ep = False
        assert current_platform.get_device_communicator_cls() != ours
        config.model_config.enable_nccl_comm_suspend = False
        config.parallel_config.configure_mock(distributed_timeout_seconds=None, nnodes=1)
        assert current_platform.get_device_communicator_cls() == ours
        config.use_cumem_cudagraph_pool = True
        communicator = unicomm_vllm._cuda.Communicator(torch.distributed.group.WORLD)
    assert communicator.ca_comm is None  # so no graph's tensors are registered
    assert "--disable-custom-all-reduce" in caught(communicator.checkpoint_prepare)["text"]

def check_group(expected_base, *checks):
    tp = parallel_state.init_model_parallel_group([[*range(SIZE)]], 0, "gloo", group_name="tp")
    communicator = tp.device_communicator
    assert isinstance(communicator, expected_base), communicator
    assert communicator.unique_name == tp.unique_name
    assert tp.use_custom_op_call
    for check in checks:
        check(tp)
    communicator.group.barrier()
    tp.destroy()
    assert caught(communicator.group.barrier)["text"] == "the group is closed"

def run_rank(rank):
    parallel_state.init_distributed_environment(SIZE, rank, f"file://{HERE}/store", 0, "gloo")
    check_group(cpu_communicator.CpuCommunicator, check_collectives)
    with mock.patch.multiple(type(current_platform), is_cpu=lambda _: 0, is_cuda=lambda _: 1):
        unicomm_vllm.register()
    checks = check_collectives, check_capture, check_fused_norm
    check_group(cuda_communicator.CudaCommunicator, *checks)
    check_settings()

theirs = current_platform.get_device_communicator_cls()
load_general_plugins()
import unicomm_vllm

flashinfer_stand_in.install()
import vllm.compilation.passes.fusion.allreduce_rms_fusion

with mock.patch("vllm.config.vllm._current_vllm_config") as config:
    config.parallel_config.enable_elastic_ep = True
    assert current_platform.get_device_communicator_cls() == theirs
torch.multiprocessing.start_processes(run_rank, nprocs=SIZE, start_method="fork")
report("finished")
"""


def test_both_communicators_under_vllms_coordinator(jobs, on_cpu):
    jobs.run(sys.executable, jobs.script(JOB), **on_cpu)
    assert jobs.read("finished")
