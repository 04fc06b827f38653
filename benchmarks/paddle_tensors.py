"""Paddle tensors beside torch's and Paddle's Gloo: `unicomm run -n 2 benchmarks/paddle_tensors.py`.

The cases are those of `unicomm bench`. Here the two frameworks take turns in one job, as the times
of separate runs differ by more than the frameworks do.
"""

from __future__ import annotations

import argparse

import unicomm as uc
from unicomm._tools.bench.arrays import PaddleArrays, TorchArrays
from unicomm._tools.bench.collectives import collective_case
from unicomm._tools.bench.libraries import PaddleGloo, Unicomm
from unicomm._tools.bench.settings import COLLECTIVES
from unicomm._tools.bench.timing import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kib", type=int, nargs="+", default=[4, 64, 1024, 16384])
    parser.add_argument("--batches", type=int, default=7)
    options, world = parser.parse_args(), uc.init()
    paddle, torch = PaddleArrays("float32"), TorchArrays("float32")
    ours, gloo = Unicomm(world), PaddleGloo(world, paddle)

    def say(*cells: str) -> None:
        if world.rank == 0:
            print("".join(f"{cell:>16}" for cell in cells), flush=True)

    say("op", "size", "Paddle, us", "torch, us", "difference", "Gloo, us", "ratio to Gloo")
    for op in COLLECTIVES:
        for kib in options.kib:
            case = collective_case(op, kib << 10, world, paddle, [ours, gloo])
            in_torch = collective_case(op, kib << 10, world, torch, [ours])
            case.contenders["torch"] = in_torch.contenders[ours.name]
            timings = measure(case, options.batches, world)["timings"]
            if wrong := [name for name, timing in timings.items() if not timing["verified"]]:
                raise SystemExit(f"{op} {case.label}: wrong results from {', '.join(wrong)}")
            times = {name: timing["microseconds"] for name, timing in timings.items()}
            mine, torchs, gloos = times[ours.name], times["torch"], times.get(gloo.name)
            peer = (f"{gloos:.1f}", f"{gloos / mine:.1f}") if gloos else ("has none",)
            say(op, case.label, f"{mine:.1f}", f"{torchs:.1f}", f"{mine - torchs:+.1f}", *peer)


if __name__ == "__main__":
    main()
