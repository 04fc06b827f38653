"""Runs the cases in each framework, and reports them."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from ..._registry.plugins import registry
from ..terminal import note
from .job import SET_UP, Job, Outcome, Verdict
from .report import report
from .supervisor import run_cases

if TYPE_CHECKING:
    from ..._conformance.case import Case


def run(
    backend: str, frameworks: list[str] | None, ranks: int, cases: list[Case], timeout: float
) -> int:
    """Returns the exit status. Without `frameworks`, it uses those that are installed."""
    results = {}
    installed = [name for name in ("numpy", "torch", "paddle") if importlib.util.find_spec(name)]
    for name in dict.fromkeys(frameworks or installed):
        if own := [case for case in cases if name in case.frameworks]:
            results[name] = _check(Job("", backend, name, ranks, timeout, []), own)
        elif frameworks:
            results[name] = {SET_UP: Outcome(Verdict.SKIPPED, f"no such case is for {name}")}
    unstarted = {name: found[SET_UP] for name, found in results.items() if SET_UP in found}
    if len(unstarted) == len(results) and (reason := registry().backends[backend].unavailable()):
        note(f"{backend} is unavailable: {reason}")
    for name in unstarted if frameworks else ():  # one that was asked for must run
        results[name][SET_UP] = unstarted[name]._replace(verdict=Verdict.FAILED)
    return 0 if report(backend, ranks, results) else 1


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
