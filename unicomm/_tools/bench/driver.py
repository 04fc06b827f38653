"""Starts the ranks of a benchmark, and reports what they have measured."""

from __future__ import annotations

import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ... import UnsupportedError, __version__
from ..._system.machine import cores, cpu_name
from .. import mpiexec
from ..installed import gpu_count
from ..processes import launch
from ..terminal import note
from . import report
from .settings import Settings


def prepare_gpus() -> int:
    """How many there are. Ranks that are threads need a queue each, set before CUDA starts."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    return gpu_count()


def run(
    settings: Settings, ranks: int, on_gpu: bool, json_file: Path | None, plot_file: Path | None
) -> int:
    """Returns the exit status."""
    status, measured = (_measure_gpu if on_gpu else _measure_cpu)(settings, ranks)
    if status:
        return status
    results = {"version": __version__, "ranks": ranks, **measured}
    report.add_ratios(results)
    report.show(results)
    if json_file:
        json_file.write_text(json.dumps(results, indent=2) + "\n")
    if plot_file:
        from .plot import draw

        draw(results, plot_file)
    if wrong := report.wrong_results(results):
        note(f"wrong results: {'; '.join(wrong)}")
    return int(bool(wrong))


def _measure_cpu(settings: Settings, ranks: int) -> tuple[int, dict[str, Any]]:
    try:
        starter = mpiexec.find(ranks)
    except mpiexec.Unavailable as reason:
        starter, settings.no_mpi = None, str(reason)
    start = functools.partial(mpiexec.launch, starter) if starter else launch
    status, measured = _measure_in("rank", start, settings, ranks)
    machine = f"{cores()} cores of {cpu_name()}"
    return status, {
        "machine": machine,
        "dtype": settings.dtype,
        "batches": settings.batches,
        **measured,
    }


def _measure_in(
    module: str, start: Callable[[list[str], int], int], settings: Settings, ranks: int
) -> tuple[int, dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="unicomm-bench-") as folder:
        settings.save(Path(folder))
        if status := start([sys.executable, "-m", f"{__package__}.{module}", folder], ranks):
            return status, {}
        return 0, json.loads(Path(folder, "results.json").read_text())


def _measure_gpu(settings: Settings, ranks: int) -> tuple[int, dict[str, Any]]:
    if gpu_count() >= ranks:
        return _measure_in("gpus_rank", launch, settings, ranks)
    from .gpu import measure_all_reduce

    try:
        return 0, measure_all_reduce(ranks, settings.sizes)
    except UnsupportedError as error:
        note(str(error))
        return 1, {}
