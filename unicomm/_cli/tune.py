"""`unicomm tune`."""

from __future__ import annotations

import enum
from typing import Annotated

import typer

from .._planning.tuning_file import BadFile, location, read
from .._tools.installed import gpu_count
from .._tools.terminal import note
from .._tools.tune import driver
from .options import Ranks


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
    """Measure the implementations of the collectives on this hardware and store the crossovers.

    They apply to groups of N ranks. The file is $UNICOMM_TUNING, or else
    $XDG_CONFIG_HOME/unicomm/tuning.json; its other entries are kept.
    """
    try:
        read(location())
    except BadFile as error:
        note(f"{location()} is left as it is: {error}. Remove it, or set UNICOMM_TUNING.")
        raise typer.Exit(1) from None
    gpus = 0 if device is DeviceType.cpu else gpu_count()
    if device is DeviceType.cuda and not gpus:
        raise typer.BadParameter("--device cuda needs torch and a GPU that it can see")
    raise typer.Exit(driver.run(ranks, on_cpu=device is not DeviceType.cuda, gpus=gpus))
