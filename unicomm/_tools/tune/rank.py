"""One process of `unicomm tune`. Its arguments are `cpu`, `cuda` or `threads N`."""

from __future__ import annotations

import statistics
import sys

import unicomm as uc

from ..._planning.tuning import hardware, tuned_ops
from ..._planning.tuning_file import BadFile, Entry, location, store
from ..terminal import console, note, size_text, table
from .cpu import CpuRig
from .sweep import Rig, Times, crossovers, sweep


def main(mode: str, threads: str = "0") -> int:
    rig = _rig(mode, int(threads))
    # Ranks that share a GPU have no NCCL, so the other ops would have one candidate.
    ops = ["all_reduce"] if mode == "threads" else tuned_ops(rig.device.type)
    return max([_tune(rig, op, stores=mode != "threads") for op in ops])


def _tune(rig: Rig, op: str, stores: bool) -> int:
    times, in_use, wrong = sweep(rig, op)
    group = rig.groups[0]
    if group.rank != 0:
        return 0
    for label, nbytes in wrong.items():
        note(f"{label} gave a WRONG result at {size_text(nbytes)}, and is left out")
    if not times:
        group._owner.planner.tables.clear()
        note(f"nothing to store for {op} on {rig.device.type}")
        note(uc.explain(op, rig.inputs[0], group=group))
        return 1
    entry: Entry = {
        "op": op,
        "device": rig.device.type,
        "hardware": hardware(rig.device),
        "ranks": group.size,
        "ranges": crossovers(times, in_use),
    }
    _show(entry, times)
    if not stores:
        print(f"Not stored: with fewer than {group.size} GPUs, the ranks shared one.")
    else:
        try:
            store(location(), entry)
        except (BadFile, OSError) as error:
            note(f"cannot store the result in {location()}: {error}")
            return 1
        print(f"Stored in {location()}")
    return int(bool(wrong))


def _rig(mode: str, threads: int) -> Rig:
    if mode == "cpu":
        return CpuRig()
    from ..gpu_rigs import ProcessRig, ThreadRig  # needs torch

    return ThreadRig(threads) if mode == "threads" else ProcessRig(uc.init())


def _show(entry: Entry, times: Times) -> None:
    labels = list(dict.fromkeys(label for row in times.values() for label in row))
    title = f"{entry['op']} on {entry['hardware']}, group of {entry['ranks']}, µs a call"
    rows = table(title, ["size"], labels)
    for nbytes, row in times.items():
        medians = (f"{statistics.median(row[k]):,.1f}" if k in row else "-" for k in labels)
        rows.add_row(size_text(nbytes), *medians)
    console().print(rows)
    rest = "above that" if len(entry["ranges"]) > 1 else "at every size"
    for item in entry["ranges"]:
        limit = item["max_bytes"]
        print(item["implementation"], f"up to {size_text(limit)}" if limit else rest)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
