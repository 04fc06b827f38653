"""`unicomm bench`."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import UnsupportedError, __version__
from .._system.machine import cores, cpu_name
from .._tools import mpiexec
from .._tools.bench import report
from .._tools.bench.settings import DTYPES, OPS, Settings
from .._tools.processes import launch
from .._tools.terminal import Ranks, note, require_writable
from .info import import_problem

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def bench(
    ops: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(OPS)}. Default: all.")
    ] = None,
    ranks: Ranks = 2,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the results as JSON.")
    ] = None,
    plot_file: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw them, as PNG, SVG or PDF.")
    ] = None,
    sizes: Annotated[
        str, typer.Option(metavar="LIST", help="Bytes in a collective's larger buffer.")
    ] = "4K,64K,1M,16M",
    tokens: Annotated[str, typer.Option(metavar="LIST", help="Tokens a rank, for moe.")] = "512",
    shapes: Annotated[
        str, typer.Option(metavar="LIST", help="Each rank's GEMM as MxKxN, for the matmuls.")
    ] = "256x256x256,2048x2048x2048",
    dtype: Annotated[str, typer.Option(help=f"One of {', '.join(DTYPES)}.")] = "float32",
    batches: Annotated[int, typer.Option(min=1, help="Timed batches for each figure.")] = 7,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Time bfloat16 all_reduce with all ranks on one GPU.")
    ] = False,
) -> None:
    """Measure latency and bus bandwidth on CPU beside MPI and Gloo, or on a GPU.

    The libraries take turns in one job. A figure is the median over batches of the slowest rank's
    time, and every batch is checked against a dense computation. Lists are separated by commas.
    """
    for op in ops or ():
        _require_choice("op", op, OPS)
    _require_choice("dtype", dtype, DTYPES)
    sizes_form = r"0*([1-9]\d*)(?:([kmg])(?:i?b)?|b?)"
    settings = Settings(
        ops=list(dict.fromkeys(ops or OPS)),
        sizes=[int(n) * _UNITS[unit] for n, unit in _parse("--sizes", sizes, sizes_form, "64K")],
        tokens=[int(n) for (n,) in _parse("--tokens", tokens, r"([1-9]\d*)", "512")],
        shapes=[
            [*map(int, shape)]
            for shape in _parse("--shapes", shapes, "x".join([r"([1-9]\d*)"] * 3), "64x32x16")
        ],
        dtype=dtype,
        batches=batches,
    )
    require_writable("--json", json_file)
    require_writable("--plot", plot_file)
    if plot_file:
        _require_plotting(plot_file)

    measured = _measure_gpu(ops, settings, ranks) if gpu else _measure(settings, ranks)
    results = {"version": __version__, "ranks": ranks, **measured}
    report.add_ratios(results)
    report.show(results)
    if json_file:
        json_file.write_text(json.dumps(results, indent=2) + "\n")
    if plot_file:
        from .._tools.bench.plot import draw

        draw(results, plot_file)
    if wrong := report.wrong_results(results):
        note(f"wrong results: {'; '.join(wrong)}")
        raise typer.Exit(1)


def _measure(settings: Settings, ranks: int) -> dict[str, Any]:
    try:
        starter = mpiexec.find(ranks)
    except mpiexec.Unavailable as reason:
        starter, settings.no_mpi = None, str(reason)
    with tempfile.TemporaryDirectory(prefix="unicomm-bench-") as folder:
        settings.save(Path(folder))
        command = [sys.executable, "-m", "unicomm._tools.bench.rank", folder]
        status = mpiexec.launch(starter, command, ranks) if starter else launch(command, ranks)
        if status:
            raise typer.Exit(status)
        measured = json.loads(Path(folder, "results.json").read_text())
    return {
        "machine": f"{cores()} cores of {cpu_name()}",
        "dtype": settings.dtype,
        "batches": settings.batches,
        **measured,
    }


def _measure_gpu(ops: list[str] | None, settings: Settings, ranks: int) -> dict[str, Any]:
    if set(ops or ()) - {"all_reduce"} or not 2 <= ranks <= 8:
        raise typer.BadParameter("it times all_reduce on 2 to 8 ranks", param_hint="--gpu")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if import_problem("torch") or not importlib.import_module("torch").cuda.is_available():
        raise typer.BadParameter("it needs a GPU and torch with CUDA", param_hint="--gpu")
    from .._tools.bench.gpu import measure_all_reduce

    try:
        return measure_all_reduce(ranks, settings.sizes)
    except UnsupportedError as error:
        note(str(error))
        raise typer.Exit(1) from None


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise typer.BadParameter(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def _parse(option: str, text: str, form: str, example: str) -> list[tuple[str, ...]]:
    items = []
    for item in text.split(","):
        if not (match := re.fullmatch(form, item.strip().lower())):
            message = f"{item!r} is not a positive value such as {example}"
            raise typer.BadParameter(message, param_hint=option)
        items.append(match.groups(""))
    return items


def _require_plotting(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter(f"{path} must end in .png, .svg or .pdf", param_hint="--plot")
    if importlib.util.find_spec("matplotlib") is None:
        message = "it needs matplotlib, which the extra unicomm[plot] installs"
        raise typer.BadParameter(message, param_hint="--plot")
