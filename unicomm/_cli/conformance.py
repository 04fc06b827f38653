"""`unicomm conformance`."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Annotated

import typer

from .._planning.capabilities import allowed_backends
from .._registry.plugins import registry
from .._tools.conformance.job import SET_UP, Job, Outcome, Verdict
from .._tools.conformance.report import report
from .._tools.conformance.supervisor import run_cases
from .._tools.terminal import Ranks, note

if TYPE_CHECKING:
    from .._conformance.case import Case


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

    results = {}
    installed = [name for name in ("numpy", "torch", "paddle") if importlib.util.find_spec(name)]
    for name in dict.fromkeys(framework or installed):
        if own := [case for case in cases if name in case.frameworks]:
            results[name] = _check(Job("", backend, name, ranks, timeout, []), own)
        elif framework:
            results[name] = {SET_UP: Outcome(Verdict.SKIPPED, f"no such case is for {name}")}
    unstarted = {name: found[SET_UP] for name, found in results.items() if SET_UP in found}
    if len(unstarted) == len(results) and (reason := registry().backends[backend].unavailable()):
        note(f"{backend} is unavailable: {reason}")
    for name in unstarted if framework else ():  # one that was asked for must run
        results[name][SET_UP] = unstarted[name]._replace(verdict=Verdict.FAILED)
    raise typer.Exit(0 if report(backend, ranks, results) else 1)


def _device_of(backend: str) -> str:
    found = registry()
    if backend not in found.backends:
        broken = [
            f"plugin {name} failed to load: {why}" for name, why in found.plugins.items() if why
        ]
        known = f"unknown backend {backend!r}; there are {', '.join(sorted(found.backends))}"
        raise typer.BadParameter("; ".join([known, *broken]), param_hint="--backend")
    return found.backends[backend].device_type


def _check(job: Job, cases: list[Case]) -> dict[str, Outcome]:
    too_large = {
        case.name: Outcome(Verdict.SKIPPED, f"needs -n {min(case.sizes)}")
        for case in cases
        if not case.size_within(job.ranks)
    }
    names = [case.name for case in cases if case.name not in too_large]
    note(f"checking {job.backend} with {job.framework}: {len(names)} cases")
    results = run_cases(job._replace(cases=names))
    return results if SET_UP in results else results | too_large
