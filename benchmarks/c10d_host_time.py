"""The host's time for a small `dist.all_reduce`: `python benchmarks/c10d_host_time.py [cpu|cuda]`.

On CPU it stands beside Gloo, `uc.all_reduce`, and torch's dispatch to a backend that does nothing.
On a GPU, which the two ranks may share, it stands beside NCCL; the clock stops once the calls are
queued. Each batch's result is checked.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from sizes import IS_TINY

RANKS, ELEMENTS = 2, 1024
#: Each call doubles the sum, so a batch must stay within float32's range.
CALLS = {"cpu": 3 if IS_TINY else 100, "cuda": 30}
BATCHES = {"cpu": 1 if IS_TINY else 41, "cuda": 5}
CPU_ALLOWANCE_MICROSECONDS = 6


def idle_group() -> Any:
    """A group of the same kind as unicomm's on this torch, whose all-reduce returns at once."""
    import torch
    import torch.distributed as dist

    class Done(dist.Work):
        def wait(self, timeout=None):
            return True

    class Idle(
        torch._C._distributed_c10d.Backend if torch.__version__ >= "2.14" else dist.ProcessGroup
    ):
        def allreduce(self, tensors, options):
            return done

    def create(store, rank, size, timeout):
        return Idle(rank, size)

    done = Done()
    dist.Backend.register_backend("idle", create, devices=["cpu"])
    return dist.new_group(backend="idle")


def contenders(x: Any) -> dict[str, Callable[[], object]]:
    import torch.distributed as dist

    import unicomm as uc

    def started(group: Any) -> None:
        dist.all_reduce(x, group=group, async_op=True).wait()

    world, peer = dist.group.WORLD, "Gloo" if x.is_cpu else "NCCL"
    groups = {"unicomm": world, peer: dist.new_group(backend=peer.lower())}
    calls = {"uc.all_reduce": partial(uc.all_reduce, x, out=x, group=uc.adopt(world))}
    for name, group in groups.items():
        calls[name] = partial(dist.all_reduce, x, group=group)
        calls[f"{name}, async_op"] = partial(started, group)
    if x.is_cpu:
        calls["dispatch"] = partial(dist.all_reduce, x, group=idle_group())
    return calls


def microseconds(name: str, call: Callable[[], object], x: Any, count: int) -> float:
    import torch
    import torch.distributed as dist

    pattern, rank = torch.arange(ELEMENTS, dtype=x.dtype), dist.get_rank()
    x.copy_(pattern * (rank + 1))
    call()  # lines the ranks up, and leaves the sum in `x`
    start = time.perf_counter()
    for _ in range(count):
        call()
    elapsed = time.perf_counter() - start
    factor = rank + 1 if name == "dispatch" else sum(range(RANKS + 1)) * float(RANKS) ** count
    if not torch.equal(x.cpu(), pattern * factor):
        sys.exit(f"{name} gave a wrong result")
    return elapsed / count * 1e6


def rank_main(device: str, rank: int, store_path: str) -> None:
    import torch
    import torch.distributed as dist

    import unicomm_torch.c10d  # noqa: F401

    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < RANKS:  # NCCL shares a GPU only between hosts
            os.environ["NCCL_HOSTID"] = f"{os.getppid()}-{rank}"
    store, timeout = dist.FileStore(store_path), timedelta(seconds=60)
    dist.init_process_group("unicomm", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    x = torch.empty(ELEMENTS, device=device)
    calls = contenders(x)
    for name, call in calls.items():
        microseconds(name, call, x, 3)
    batches = [
        {name: microseconds(name, call, x, CALLS[device]) for name, call in calls.items()}
        for _ in range(BATCHES[device])
    ]
    if rank == 0:
        print(f"torch {torch.__version__}, {device}, {RANKS} ranks, {x.nbytes} bytes: µs a call")
        report({name: statistics.median(batch[name] for batch in batches) for name in calls})
    dist.barrier()
    dist.destroy_process_group()


def report(times: dict[str, float]) -> None:
    for name, value in times.items():
        print(f"  {name:<20}{value:8.1f}")
    if "dispatch" in times:
        extra = times["unicomm"] - times["uc.all_reduce"] - times["dispatch"]
        print(f"The backend adds {extra:.1f} µs; the target is {CPU_ALLOWANCE_MICROSECONDS}.")
    else:
        ratio = times["unicomm, async_op"] / times["NCCL, async_op"]
        print(f"With async_op it takes {ratio:.2f} of NCCL's time; the target is 1.")


def main(device: str = "cpu") -> None:
    if device not in CALLS:
        sys.exit(f"the device must be cpu or cuda, not {device!r}")
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--rank", device, f"{folder}/store"]
        ranks = [
            subprocess.Popen([*command, str(rank)], env=os.environ | env) for rank in range(RANKS)
        ]
        sys.exit(any([process.wait() for process in ranks]))  # noqa: C419


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        rank_main(sys.argv[2], int(sys.argv[4]), sys.argv[3])
    else:
        main(*sys.argv[1:])
