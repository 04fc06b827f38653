"""One process of `unicomm bench --gpu` where each rank has a GPU: our defaults beside NCCL."""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

import unicomm as uc

from ..gpu_rigs import ProcessRig
from ..terminal import note, size_text
from .settings import Settings


def main(folder: Path) -> None:
    settings, world = Settings.load(folder), uc.init()
    only_nccl = world.split(0)
    assert only_nccl is not None
    only_nccl.configure(backends="nccl")
    rigs = {"unicomm": ProcessRig(world), "NCCL": ProcessRig(only_nccl)}
    cases = [_case(rigs, op, n, settings.batches) for op in settings.ops for n in settings.sizes]
    results = {
        "machine": f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}",
        "dtype": "bfloat16",
        "tensors": f"torch {torch.__version__}",
        "libraries": {"unicomm": uc.__version__},
        "missing": {},
        "cases": cases,
    }
    if world.rank == 0:
        (folder / "results.json").write_text(json.dumps(results))


def _case(rigs: dict[str, ProcessRig], op: str, nbytes: int, batches: int) -> dict[str, Any]:
    timings, ours = {}, rigs["unicomm"]
    (world,) = ours.groups
    bus_bytes = nbytes * (world.size - 1) / world.size * (2 if op == "all_reduce" else 1)
    for name, rig in rigs.items():
        rig.load(op, nbytes)
        rig.run()
        times, is_right = [], True
        for _ in range(batches):
            times.append(max(rig.gather(rig.microseconds())))
            is_right &= all(rig.gather(rig.is_right()))
        time = statistics.median(times)
        timings[name] = {
            "microseconds": time,
            "bus_gb_per_s": bus_bytes / time / 1e3,
            "verified": is_right,
        }
    choice = uc.explain(op, ours.inputs[0], group=world)
    if world.rank == 0:
        note(f"{op} {size_text(nbytes)} runs on {', '.join(choice.backends)}")
    common = {"case": size_text(nbytes), "bytes": nbytes, "peak_bytes": None, "declined": {}}
    return {"op": op, "timings": timings, **common}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
