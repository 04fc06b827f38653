"""All-reduce on 2 hosts of 2 ranks, beside flat Gloo: `python benchmarks/two_hosts.py [Mbit/s]`.

The hosts are network namespaces on this machine, with a link of each given speed; 0 is no limit.
"""

from __future__ import annotations

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from sizes import IS_TINY

SIZES = (4 << 10,) if IS_TINY else (4 << 10, 64 << 10, 1 << 20, 16 << 20)


def rank_main() -> None:
    import torch.distributed as dist

    import unicomm as uc
    from unicomm._tools.bench.arrays import TorchArrays
    from unicomm._tools.bench.collectives import collective_case
    from unicomm._tools.bench.libraries import Unicomm
    from unicomm._tools.bench.timing import measure

    class FlatGloo:
        name = "Gloo"

        def variants(self, op, x, out):
            return [partial(dist.all_reduce, x)]

    dist.init_process_group("gloo")
    world, arrays = uc.init(), TorchArrays("float32")
    for nbytes in SIZES:
        case = collective_case("all_reduce", nbytes, world, arrays, [Unicomm(world), FlatGloo()])
        timings = measure(case, 1 if IS_TINY else 7, world)["timings"]
        if not all(timing["verified"] for timing in timings.values()):
            sys.exit(f"a wrong result at {case.label}")
        ours, flat = (timings[name]["microseconds"] for name in ("unicomm", "Gloo"))
        if world.rank == 0:
            print(f"  {case.label}: {ours:,.0f} µs, Gloo {flat:,.0f}, ratio {flat / ours:.2f}")
    world.barrier()
    dist.destroy_process_group()


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
    from hosts import Hosts

    for megabits in map(int, sys.argv[1:] or (0, 1000)):
        print(f"{megabits} Mbit/s" if megabits else "no limit", flush=True)
        with Hosts() as hosts:
            if megabits:
                hosts.limit(megabits)
            ranks = [
                subprocess.Popen(
                    [*hosts.on(rank // 2), sys.executable, __file__],
                    env={**os.environ, "OMP_NUM_THREADS": "1", **hosts.variables("torch", rank, 4)},
                )
                for rank in range(4)
            ]
            if any([process.wait() for process in ranks]):  # noqa: C419
                sys.exit(1)


if __name__ == "__main__":
    rank_main() if "RANK" in os.environ else main()
