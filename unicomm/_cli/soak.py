"""`unicomm soak`."""

from __future__ import annotations

import secrets
from pathlib import Path
from typing import Annotated

import typer

from .._tools.soak import driver
from .._tools.soak.tally import Goal, Tally
from .options import Ranks, require_writable

_MAX_OPS = 10**15


def soak(
    ranks: Ranks = 4,
    ops: Annotated[
        int, typer.Option(min=1, max=_MAX_OPS, help="Ops to verify, at least.")
    ] = 100_000,
    kills: Annotated[int, typer.Option(min=0, max=10**6, help="Times to kill a rank.")] = 20,
    interrupts: Annotated[
        int, typer.Option(min=0, max=10**6, help="Times to give one rank a Ctrl-C.")
    ] = 0,
    stops: Annotated[
        int, typer.Option(min=0, max=10**6, help="Times to stop a rank, which costs a timeout.")
    ] = 0,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Fixes each op's arguments. Default: a random one.")
    ] = None,
    first: Annotated[
        int, typer.Option(min=0, max=_MAX_OPS, help="The first op's number, to repeat a fault.")
    ] = 0,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="So long without progress is a hang.")
    ] = 30,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the results as JSON.")
    ] = None,
) -> None:
    """Run random ops on CPU, verify every result, and kill ranks at random moments.

    After a kill, an interrupt or a stop, every survivor must name that rank. The exit status is 1
    after any wrong result, hang, wrong blame or other error.
    """
    if kills and ranks == 1:
        message = "a kill needs a survivor: pass --kills 0, or -n 2 or more"
        raise typer.BadParameter(message, param_hint="--kills")
    if interrupts and ranks == 1:
        message = "an interrupt needs a survivor: pass -n 2 or more"
        raise typer.BadParameter(message, param_hint="--interrupts")
    if stops and ranks == 1:
        raise typer.BadParameter("a stop needs a survivor: pass -n 2 or more", param_hint="--stops")
    if not 0 < timeout <= 1e6:
        message = f"it must be above 0 and at most 1e6 seconds, not {timeout:g}"
        raise typer.BadParameter(message, param_hint="--timeout")
    require_writable("--json", json_file)

    tally = Tally(secrets.randbits(32) if seed is None else seed, ranks, first)
    raise typer.Exit(driver.run(tally, Goal(ops, kills, interrupts, stops), timeout, json_file))
