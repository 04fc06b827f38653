"""Starts the ranks of a benchmark, and reports what they have measured."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from ... import UnsupportedError, __version__
from ..._system.machine import cores, cpu_name
from .. import mpiexec
from ..gpus import gpu_count
from ..processes import launch
from ..terminal import note
from . import report
from .settings import Settings


def prepare_gpu() -> bool:
    """Whether there is one. Ranks that are threads need a queue each, set before CUDA starts."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    return gpu_count() > 0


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
    with tempfile.TemporaryDirectory(prefix="unicomm-bench-") as folder:
        settings.save(Path(folder))
        command = [sys.executable, "-m", f"{__package__}.rank", folder]
        status = mpiexec.launch(starter, command, ranks) if starter else launch(command, ranks)
        if status:
            return status, {}
        measured = json.loads(Path(folder, "results.json").read_text())
    machine = f"{cores()} cores of {cpu_name()}"
    return 0, {"machine": machine, "dtype": settings.dtype, "batches": settings.batches, **measured}


def _measure_gpu(settings: Settings, ranks: int) -> tuple[int, dict[str, Any]]:
    from .gpu import measure_all_reduce

    try:
        return 0, measure_all_reduce(ranks, settings.sizes)
    except UnsupportedError as error:
        note(str(error))
        return 1, {}
