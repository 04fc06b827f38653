"""Runs cases in jobs of ranks, with a new job after each crash or hang."""

from __future__ import annotations

import os
import signal
import sys
import tempfile

import typer

from .. import mpiexec
from ..processes import launch
from .job import SET_UP, Job, Outcome, Verdict

SHUTDOWN = "shutdown"
_STACK_LINES = 8
_STOPPED = [128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]


def run_cases(job: Job) -> dict[str, Outcome]:
    """By case. Holds `SET_UP` if no further case could start, and `SHUTDOWN` if the end failed."""
    results: dict[str, Outcome] = {}
    while pending := [name for name in job.cases if name not in results]:
        with tempfile.TemporaryDirectory(prefix="unicomm-") as folder:
            part = job._replace(folder=folder, cases=pending)
            try:
                results |= _outcomes(part, _run(part))
            except mpiexec.Unavailable as problem:
                results[SET_UP] = Outcome(Verdict.FAILED, f"mpi is unavailable: {problem}")
        if SET_UP in results:
            break
    return results


def _run(job: Job) -> int:
    os.environ.pop("PYTHONOPTIMIZE", None)  # the cases are made of asserts
    command = [sys.executable, "-m", f"{__package__}.rank", job.save()]
    if job.backend == "mpi":
        status = mpiexec.launch(mpiexec.find(job.ranks), command, job.ranks)
    else:
        status = launch(command, job.ranks)
    if status in _STOPPED:
        raise typer.Exit(status)
    return status


def _outcomes(job: Job, status: int) -> dict[str, Outcome]:
    by_rank = [job.outcomes(rank) for rank in range(job.ranks)]
    results: dict[str, Outcome] = {}
    for step in (SET_UP, *job.cases):
        found = [outcomes[step] for outcomes in by_rank if step in outcomes]
        worst = max(found, key=lambda outcome: outcome.verdict, default=Outcome(Verdict.SKIPPED))
        if silent := [rank for rank, outcomes in enumerate(by_rank) if step not in outcomes]:
            causes = [worst.detail] if worst.verdict == Verdict.FAILED else []
            detail = "\n".join([*causes, *(_ending(job, rank, status) for rank in silent)])
            return results | {step: Outcome(Verdict.FAILED, detail)}
        if step != SET_UP:
            results[step] = worst
        elif any(outcome.verdict != Verdict.PASSED for outcome in found):
            return {step: worst if worst.verdict != Verdict.PASSED else min(found)}
    if status:
        endings = [_ending(job, rank, status) for rank in range(job.ranks) if job.stack(rank)]
        detail = "\n".join(endings) or f"the job ended with status {status} after its last case"
        results[SHUTDOWN] = Outcome(Verdict.FAILED, detail)
    return results


def _ending(job: Job, rank: int, status: int) -> str:
    stack = job.stack(rank)
    cause = stack.partition("\n")[0]
    if cause.startswith("Timeout"):
        cause = f"hung for {job.timeout:g} s"
    else:
        cause = f"crashed: {cause}" if cause else f"did not finish; the job's status was {status}"
    # The main thread comes last.
    frames = [line for line in stack.rpartition("call first")[2].split("\n") if "File " in line]
    return "\n".join([f"rank {rank} {cause}", *frames[:_STACK_LINES]])
