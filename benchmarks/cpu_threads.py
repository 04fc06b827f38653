"""CPU all-reduce on ranks of several cores, beside DeepSpeed's: `python benchmarks/cpu_threads.py`.

It needs 16 cores with AVX-512, and the sources that `pip install --no-deps deepspeed` brings.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import unicomm as uc

#: Ranks, and the threads of each.
SHAPES = ((2, 8), (4, 4), (8, 1), (2, 1))
SIZES = (4 << 10, 64 << 10, 1 << 20, 16 << 20)
#: Each call multiplies the values by W, which is exact. So many stay within bfloat16's range.
_CALLS, _FIRST_SCALE = 20, 2.0**-40
_BATCHES = 7


def main() -> None:
    _deepspeed()  # built once, before the ranks need it
    for ranks, threads in SHAPES:
        variables = {"OMP_NUM_THREADS": str(threads), "LOCAL_SIZE": str(ranks)}
        command = [sys.executable, "-m", "unicomm", "run", "-n", str(ranks), __file__, "rank"]
        subprocess.run(command, env=os.environ | variables, check=True)


def _deepspeed() -> Any:
    from torch.utils.cpp_extension import load

    package = importlib.util.find_spec("deepspeed")
    if package is None or package.origin is None:
        raise SystemExit("the peer is missing: pip install --no-deps deepspeed")
    folder = Path(package.origin).parent / "ops" / "csrc" / "cpu" / "comm"
    sources = [str(folder / name) for name in ("shm.cpp", "shm_interface.cpp")]
    return load("deepspeed_shm", sources, extra_cflags=["-O2", "-fopenmp"])


def rank_main() -> None:
    threads, rank = int(os.environ["OMP_NUM_THREADS"]), int(os.environ["UNICOMM_RANK"])
    cores = sorted(os.sched_getaffinity(0))[rank * threads : (rank + 1) * threads]
    os.sched_setaffinity(0, cores)  # before torch starts its threads
    import torch

    world = uc.init()
    for turn in range(world.size):  # torch's loader takes a lock that is slow to contend for
        if turn == rank:
            peer = _deepspeed()
        world.barrier()
    peer.initialize(world.size, rank)
    libraries = (lambda x: uc.all_reduce(x, out=x), torch.ops.deepspeed.inference_all_reduce_)
    a = torch.randn(256, 256)

    for setting, before in (("back to back", None), ("between GEMMs", lambda: a @ a)):
        cells, ratios = [], []
        for nbytes in SIZES:
            batches = [
                [_batch(world, call, nbytes, before) for call in libraries] for _ in range(_BATCHES)
            ]
            ours, theirs = map(statistics.median, zip(*batches, strict=True))
            cells.append(f"{ours:.1f} / {theirs:.1f}")
            ratios.append(theirs / ours)
        if rank == 0:
            summary = f"{statistics.geometric_mean(ratios):.2f}x, {min(ratios):.2f}x at worst"
            print(f"{world.size} x {threads}, {setting}: {', '.join(cells)}; {summary}", flush=True)


@functools.cache
def _pattern(nbytes: int) -> Any:
    import torch

    return (torch.arange(nbytes // 2, dtype=torch.int32) % 7).bfloat16() * _FIRST_SCALE


def _batch(
    world: uc.Group, call: Callable[[Any], Any], nbytes: int, before: Callable[[], Any] | None
) -> float:
    """The slowest rank's microseconds a call."""
    import torch

    pattern = _pattern(nbytes)
    x, seconds = pattern * (world.rank % 2 + 1), 0.0
    calls = _CALLS if nbytes <= 1 << 20 else _CALLS // 4
    call(x)  # ranks leave a call closer together than they leave a barrier
    for _ in range(calls - 1):
        if before:
            before()
            x.neg_().neg_()  # a model's tensor has just been written
            world.barrier()
        start = time.perf_counter()
        call(x)
        seconds += time.perf_counter() - start
    if not torch.equal(x, pattern * (1.5 * world.size**calls)):
        raise SystemExit(f"a wrong result of {nbytes} bytes from {call}")
    return float(uc.all_reduce(torch.tensor(seconds / (calls - 1) * 1e6), op="max"))


if __name__ == "__main__":
    rank_main() if sys.argv[1:] == ["rank"] else main()
