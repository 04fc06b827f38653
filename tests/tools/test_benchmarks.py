"""The benchmarks follow the code. Each checks its own results, and nothing here judges a time."""

import shutil
import sys
from pathlib import Path

import pytest

from jobs import UNICOMM, needs

pytestmark = pytest.mark.cpu_only

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.frameworks("mixed")
def test_all_import(jobs):
    names = ", ".join(path.stem for path in BENCHMARKS.glob("*.py"))
    jobs.run(sys.executable, "-c", f"import {names}", PYTHONPATH=BENCHMARKS)


@pytest.mark.parametrize(
    ("ranks", "command", "last_figure"),
    [
        needs("torch", None, "c10d_host_time.py cpu", "batch_isend_irecv"),
        needs("torch", 1, "new_shapes.py", "moe_combine, each count 3x"),
        needs("torch", 2, "moe_spares_cpu.py", "times as fast"),
        needs("torch", 2, "sweep_cpu.py rmsnorm|entropy", "rmsnorm, backward, eager"),
        needs("torch", None, "two_hosts.py 0", "ratio"),
        needs("mixed", 2, "paddle_tensors.py --kib 1 --batches 1", "all_to_all"),
    ],
)
def test_those_of_the_cpu_run(jobs, ranks, command, last_figure):
    script, *options = command.split()
    launcher = (*UNICOMM, "run", "-n", ranks) if ranks else (sys.executable,)
    assert last_figure in jobs.run(*launcher, BENCHMARKS / script, *options, BENCHMARK_TINY=1).out


def test_the_manuals_tables_can_be_drawn(jobs):
    for path in ("benchmarks/draw_gpu.py", "docs/benchmarks.md"):
        (jobs.folder / path).parent.mkdir()
        shutil.copy(BENCHMARKS.parent / path, jobs.folder / path)
    jobs.run(sys.executable, jobs.folder / "benchmarks" / "draw_gpu.py")
    assert len([*jobs.folder.glob("docs/*.png")]) == 2
