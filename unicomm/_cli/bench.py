"""`unicomm bench`."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path
from typing import Annotated

import typer

from .._tools.bench import driver
from .._tools.bench.settings import COLLECTIVES, DTYPES, FRAMEWORKS, OPS, Settings
from .options import Ranks, require_writable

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
        bool,
        typer.Option(
            "--gpu",
            help="Time bfloat16 collectives beside NCCL, with a GPU for each rank. With fewer, "
            "time all_reduce with all ranks on one GPU.",
        ),
    ] = False,
    framework: Annotated[
        str | None,
        typer.Option(help=f"Whose tensors: {', '.join(FRAMEWORKS)}. Default: torch, or numpy."),
    ] = None,
) -> None:
    """Measure latency and bus bandwidth on CPU beside MPI and Gloo, or on a GPU.

    The libraries take turns in one job. A figure is the median over batches of the slowest rank's
    time, and every batch is checked against a dense computation. Lists are separated by commas.
    """
    for op in ops or ():
        _require_choice("op", op, OPS)
    _require_choice("dtype", dtype, DTYPES)
    if framework:
        _require_framework(framework, gpu)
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
        framework=framework,
    )
    require_writable("--json", json_file)
    require_writable("--plot", plot_file)
    if plot_file:
        _require_plotting(plot_file)

    if gpu:
        settings.ops = _gpu_ops(ops or [], ranks)
    raise typer.Exit(driver.run(settings, ranks, gpu, json_file, plot_file))


def _gpu_ops(asked: list[str], ranks: int) -> list[str]:
    if set(asked) - set(COLLECTIVES) or not 2 <= ranks <= 8:
        message = f"it times {', '.join(COLLECTIVES)} on 2 to 8 ranks"
        raise typer.BadParameter(message, param_hint="--gpu")
    if not (gpus := driver.prepare_gpus()):
        raise typer.BadParameter("it needs a GPU and torch with CUDA", param_hint="--gpu")
    if gpus < ranks and set(asked) - {"all_reduce"}:
        message = f"with fewer than {ranks} GPUs it times only all_reduce"
        raise typer.BadParameter(message, param_hint="--gpu")
    return list(dict.fromkeys(asked or COLLECTIVES))


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise typer.BadParameter(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def _require_framework(name: str, gpu: bool) -> None:
    _require_choice("framework", name, FRAMEWORKS)
    if gpu and name != "torch":
        raise typer.BadParameter("--gpu times only torch tensors", param_hint="--framework")
    if importlib.util.find_spec(name) is None:
        raise typer.BadParameter(f"{name} is not installed", param_hint="--framework")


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
