"""`unicomm conformance`."""

from __future__ import annotations

from typing import Annotated

import typer

from .._planning.capabilities import allowed_backends
from .._registry.plugins import registry
from .._tools.conformance import driver
from .options import Ranks


def conformance(
    ranks: Ranks = 2,
    backend: Annotated[
        str | None,
        typer.Option(metavar="B", help="Default: the first of UNICOMM_BACKENDS, else shm."),
    ] = None,
    framework: Annotated[
        list[str] | None,
        typer.Option(
            metavar="F",
            help="torch, paddle, numpy or mixed; may repeat. "
            "Default: each that is installed and has the backend's device.",
        ),
    ] = None,
    text: Annotated[
        str, typer.Option("-k", metavar="TEXT", help="Only the cases whose name contains it.")
    ] = "",
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, max=86400, help="After which a case hangs.")
    ] = 120,
) -> None:
    """Check every op and gradient on one backend against dense results."""
    from .._conformance.case import FRAMEWORKS
    from .._conformance.cases import CASES

    spellings = {name.lower(): name for name in registry().backends}
    first = [*allowed_backends(), "shm"][0]
    backend = backend or spellings.get(first, first)
    device = _device_of(backend)
    if unknown := [name for name in framework or () if name not in FRAMEWORKS]:
        message = f"{unknown[0]!r} is not one of {', '.join(FRAMEWORKS)}"
        raise typer.BadParameter(message, param_hint="--framework")
    cases = [case for case in CASES if text in case.name and (device == "cpu" or not case.cpu_only)]
    if not cases:
        message = f"no case for {device} tensors has {text!r} in its name"
        raise typer.BadParameter(message, param_hint="-k")
    raise typer.Exit(driver.run(backend, framework, ranks, cases, timeout))


def _device_of(backend: str) -> str:
    found = registry()
    if backend not in found.backends:
        broken = [
            f"plugin {name} failed to load: {why}" for name, why in found.plugins.items() if why
        ]
        known = f"unknown backend {backend!r}; there are {', '.join(sorted(found.backends))}"
        raise typer.BadParameter("; ".join([known, *broken]), param_hint="--backend")
    return found.backends[backend].device_type
