"""`unicomm info`."""

from __future__ import annotations

from typing import Annotated

import typer

from .._tools.info import print_info


def info(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show the frameworks, devices, plugins and backends, and why any is unavailable."""
    print_info(as_json)
