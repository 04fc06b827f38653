"""Times the contenders of a case in turns, and checks what they computed."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import unicomm as uc

from .libraries import Call

_BATCH_SECONDS = 0.04


@dataclass
class Variant:
    """One way for a contender to run a case."""

    call: Call
    #: Given the last call's result and the number of calls since `reset`.
    is_right: Callable[[Any, int], bool]
    reset: Callable[[], None] = lambda: None
    #: More calls than this without a `reset` would overflow.
    max_calls: int = 1 << 30


@dataclass
class Case:
    op: str
    label: str
    #: The size, and the bytes that each rank must send if every link is used alike.
    nbytes: int
    bus_bytes: float
    contenders: dict[str, list[Variant]] = field(default_factory=dict)
    #: Why a contender takes no part.
    declined: dict[str, str] = field(default_factory=dict)


def matches(got: Any, expected: Any, tolerance: float) -> bool:
    """Whether the largest error is within a fraction of the largest value. NaN never is."""
    if got.shape != expected.shape:
        return False
    return not got.size or bool(np.abs(got - expected).max() <= tolerance * np.abs(expected).max())


def measure(case: Case, batches: int, world: uc.Group) -> dict[str, Any]:
    """Collective. Every rank gets the same figures, and so makes the same choices."""
    right = dict.fromkeys(case.contenders, True)

    def batch(name: str, variant: Variant, calls: int) -> float:
        seconds, is_right = _batch(variant, calls, world)
        slowest, wrong = _largest(world, seconds, not is_right)
        right[name] &= not wrong
        return slowest

    def calibrate(name: str, variant: Variant) -> tuple[float, int, Variant]:
        seconds = batch(name, variant, 1)  # cold: it plans, connects and touches new pages
        if seconds < 2 * _BATCH_SECONDS or len(case.contenders[name]) > 1:
            seconds = batch(name, variant, 1)
        if seconds < _BATCH_SECONDS / 2:
            seconds = batch(name, variant, math.ceil(_BATCH_SECONDS / 2 / seconds))
        return seconds, math.ceil(_BATCH_SECONDS / seconds), variant

    chosen = {
        name: min((calibrate(name, variant) for variant in variants), key=lambda trial: trial[0])
        for name, variants in case.contenders.items()
    }
    names = list(chosen)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(batches):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            _, calls, variant = chosen[name]
            samples[name].append(batch(name, variant, calls))
    (peak,) = _largest(world, _peak_bytes(chosen["unicomm"][2]))
    return {
        "op": case.op,
        "case": case.label,
        "bytes": case.nbytes,
        "peak_bytes": None if peak < 0 else int(peak),
        "declined": case.declined,
        "timings": {
            name: {
                "microseconds": statistics.median(seconds) * 1e6,
                "bus_gb_per_s": case.bus_bytes / statistics.median(seconds) / 1e9,
                "batch_microseconds": [value * 1e6 for value in seconds],
                "calls_per_batch": chosen[name][1],
                "verified": right[name],
            }
            for name, seconds in samples.items()
        },
    }


def _batch(variant: Variant, calls: int, world: uc.Group) -> tuple[float, bool]:
    """This rank's seconds a call, and whether the last result is right."""
    call, seconds = variant.call, 0.0
    gc.disable()
    for done in range(0, calls, variant.max_calls):
        count = min(variant.max_calls, calls - done)
        variant.reset()
        world.barrier()
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        result = call()
        seconds += time.perf_counter() - start
    gc.enable()
    world.barrier()  # checking would take memory bandwidth from a rank that is still timing
    return seconds / calls, variant.is_right(result, count)


def _largest(world: uc.Group, *values: float) -> list[float]:
    return [*map(float, uc.all_reduce(np.array(values, np.float64), op="max", group=world))]


def _peak_bytes(variant: Variant) -> int:
    """How far one warm call raises the resident set, or -1 if the kernel will not say."""

    def status(name: str) -> int:
        found = re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
        if found is None:
            raise OSError(f"no {name}")
        return int(found[1]) << 10

    variant.reset()
    with contextlib.suppress(AttributeError):  # freed pages that glibc keeps would hide growth
        ctypes.CDLL(None).malloc_trim(0)
    before = None
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = status("VmHWM")
    variant.call()
    return -1 if before is None else max(0, status("VmHWM") - before)
