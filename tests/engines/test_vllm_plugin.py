"""The plugin under vLLM's own group coordinator, on CPU tensors.

Importing vLLM takes most of the time, so one job does it once, and then forks its ranks.
"""

import sys

import pytest

pytestmark = pytest.mark.frameworks("torch")

JOB = """
from unittest import mock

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
    check_group(cuda_communicator.CudaCommunicator, check_collectives, check_capture)

theirs = current_platform.get_device_communicator_cls()
load_general_plugins()
import unicomm_vllm

with mock.patch("vllm.config.vllm._current_vllm_config") as config:
    config.parallel_config.enable_elastic_ep = True
    assert current_platform.get_device_communicator_cls() == theirs
torch.multiprocessing.start_processes(run_rank, nprocs=SIZE, start_method="fork")
report("finished")
"""


def test_both_communicators_under_vllms_coordinator(jobs, on_cpu):
    jobs.run(sys.executable, jobs.script(JOB), **on_cpu)
    assert jobs.read("finished")
