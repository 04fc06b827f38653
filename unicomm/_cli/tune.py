"""`unicomm tune`."""

from __future__ import annotations

import enum
import os
import sys
from typing import Annotated

import typer

from .._planning.tuning_file import BadFile, location, read
from .._tools.processes import Process, launch, supervise
from .._tools.terminal import Ranks, note
from .info import import_problem

_RANK = (sys.executable, "-m", "unicomm._tools.tune.rank")


class DeviceType(str, enum.Enum):
    cpu = "cpu"
    cuda = "cuda"


def tune(
    ranks: Ranks = 2,
    device: Annotated[
        DeviceType | None,
        typer.Option(help="Tune only this. By default: the CPU, and CUDA if torch sees a GPU."),
    ] = None,
) -> None:
    """Measure the all-reduce algorithms on this hardware and store the crossovers.

    They apply to groups of N ranks. The file is $UNICOMM_TUNING, or else
    $XDG_CONFIG_HOME/unicomm/tuning.json; its other entries are kept.
    """
    try:
        read(location())
    except BadFile as error:
        note(f"{location()} is left as it is: {error}. Remove it, or set UNICOMM_TUNING.")
        raise typer.Exit(1) from None
    gpus = 0 if device is DeviceType.cpu else _gpu_count()
    if device is DeviceType.cuda and not gpus:
        raise typer.BadParameter("--device cuda needs torch and a GPU that it can see")
    status = 0 if device is DeviceType.cuda else launch([*_RANK, "cpu"], ranks)
    if gpus and status < 128:  # not after Ctrl-C
        status = _tune_cuda(ranks, gpus) or status
    raise typer.Exit(status)


def _gpu_count() -> int:
    return 0 if import_problem("torch") else int(sys.modules["torch"].cuda.device_count())


def _tune_cuda(ranks: int, gpus: int) -> int:
    if gpus >= ranks:
        return launch([*_RANK, "cuda"], ranks)
    # NCCL refuses ranks that share a GPU, and OneGpu needs a queue for each stream.
    environment = {**os.environ, "UNICOMM_BACKENDS": "cuda", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    return supervise([Process("the GPU's process", [*_RANK, "threads", str(ranks)], environment)])
