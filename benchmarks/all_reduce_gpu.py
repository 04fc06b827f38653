"""The GPU all-reduce beside its peers, and the calls that should cost no more than it does."""

from __future__ import annotations

import itertools
from typing import Any

import all_reduce_sglang
import torch
from decode_ops import SIZES, summary

import unicomm as uc
from unicomm._tools.bench.gpu import FreshInputs, measure_all_reduce
from unicomm._tools.one_gpu import OneGpu

WIDTHS = (2880, 5120, 7168)
TOKENS = (1, 3, 6, 12, 24, 48, 96, 200, 512)


def verified(timing: dict[str, Any], case: str) -> float:
    if not timing["verified"]:
        raise SystemExit(f"a wrong result: {case}")
    return float(timing["microseconds"])


def beside_peers() -> None:
    ratios: dict[str, list[float]] = {}
    for size, width in itertools.product(SIZES, WIDTHS):
        sizes = [2 * width * tokens for tokens in TOKENS]
        results = measure_all_reduce(size, sizes, {"SGLang": all_reduce_sglang.forms}, width)
        if results["missing"]:
            raise SystemExit(str(results["missing"]))
        for tokens, case in zip(TOKENS, results["cases"], strict=True):
            point = f"W={size} {tokens:3} x {width}"
            times = {name: verified(t, f"{name}, {point}") for name, t in case["timings"].items()}
            cells = ", ".join(f"{name} {value:.2f}" for name, value in times.items())
            ours = times.pop("unicomm")
            print(f"{point}: {cells}: {min(times.values()) / ours:.2f}x", flush=True)
            for name, value in (*times.items(), ("the fastest", min(times.values()))):
                ratios.setdefault(name, []).append(value / ours)
    for name, values in ratios.items():
        print(f"beside {name}: {summary(values)}")


def ragged() -> None:
    for size in SIZES:
        with OneGpu(size) as ranks:
            for kib in (4, 64, 256, 2048):
                case = f"W={size} {kib:4} KiB"
                works = (FreshInputs(ranks, (kib << 10) - less) for less in (0, 6))
                whole, short = (verified(work.timing(work.ours), case) for work in works)
                print(f"{case}: {whole:.2f}, and 6 bytes shorter {short:.2f}: {short / whole:.2f}")


def gathers_and_scatters() -> None:
    """The size is that of the larger tensor."""
    for size in SIZES:
        with OneGpu(size) as ranks:
            for kib in (4, 16, 64, 1024):
                case = f"W={size} {kib:4} KiB"
                times = _gathers_and_scatters(ranks, FreshInputs(ranks, kib << 10))
                cells = (f"{op} {verified(timing, case):.2f}" for op, timing in times.items())
                print(f"{case}: {', '.join(cells)}")


def _gathers_and_scatters(ranks: OneGpu, work: FreshInputs) -> dict[str, dict[str, Any]]:
    size, groups, x, out = ranks.size, ranks.groups, work.inputs, work.outputs
    shares, places = ([each.chunk(size)[0] for each in tensors] for tensors in (x, out))
    transposed = torch.stack(x).view(size, size, -1).transpose(0, 1).flatten(1).unbind()
    forms = {
        "all_gather": (shares, out, [transposed[0]] * size),
        "reduce_scatter": (x, places, work.total.chunk(size)),
        "all_to_all": (x, out, transposed),
    }

    def timing(name: str) -> dict[str, Any]:
        op, (inputs, outputs, expected) = getattr(uc, name), forms[name]
        return work.timing(lambda r: op(inputs[r], out=outputs[r], group=groups[r]), 0, expected)

    return {"all_reduce": work.timing(work.ours), **{name: timing(name) for name in forms}}
