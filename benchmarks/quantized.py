"""Reductions with `quant`, beside the same calls without it."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import torch
from decode_ops import SIZES, randoms

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu

WIDTH = 5120
TOKENS = (8, 64, 256, 1600)
QUANTS = (None, "fp8", "mxfp8")


def main() -> None:
    ratios: dict[Callable[..., Any], list[float]] = {uc.all_reduce: [], uc.reduce_scatter: []}
    for size in SIZES:
        with OneGpu(size) as ranks:
            for op, found in ratios.items():
                for shape in ([2 * 4096], *([tokens, WIDTH] for tokens in TOKENS)):
                    x = randoms(ranks, *shape)
                    plain, *times = (_time(ranks, op, x, quant) for quant in QUANTS)
                    found += [time / plain for time in times]
                    cells = ", ".join(map("{} {:.1f}".format, QUANTS, (plain, *times)))
                    print(f"W={size} {op.__name__} {x[0].nbytes >> 10} KiB: {cells}", flush=True)
    for op, found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(f"{op.__name__}: {mean:.2f} times the plain time, and {max(found):.2f} at worst")


def _time(ranks: OneGpu, op: Callable[..., Any], x: list[Any], quant: str | None) -> float:
    total = sum(part.float() for part in x)
    expected = [total] * ranks.size if op is uc.all_reduce else total.chunk(ranks.size)
    out = [torch.empty_like(part, dtype=x[0].dtype) for part in expected]
    microseconds = ranks.microseconds(
        lambda rank: op(x[rank], quant=quant, out=out[rank], group=ranks.groups[rank]),
        lambda: [result.fill_(torch.nan) for result in out],
        60 if x[0].nbytes < 1 << 20 else 12,
    )
    for found, wanted in zip(out, expected, strict=True):
        if not (found - wanted).norm() < (0.06 if quant else 0.004) * wanted.norm():
            raise SystemExit(f"a wrong result with quant={quant}")
    return microseconds
