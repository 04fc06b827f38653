"""One rank of `unicomm conformance`."""

from __future__ import annotations

import faulthandler
import os
import sys
import traceback
import warnings
from pathlib import Path

import unicomm as uc

from ..._conformance.case import Case
from ..._conformance.cases import CASES
from ..._conformance.rank import Rank, Team, modules_of
from ..._conformance.tensors import kit_for
from ..._registry.plugins import registry
from ..terminal import explain
from .job import SET_UP, Job, Outcome, Verdict

_RANK_VARIABLES = ("UNICOMM_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
# The watchdog covers a whole case, and must be the first to end a wait.
_PATIENCE = 4
_IMPORT_SECONDS = 120


class _Runner:
    def __init__(self, job: Job, rank: int) -> None:
        self._job, self._rank = job, rank
        self._backend = registry().backends[job.backend]
        self._device = self._backend.device_type
        self._groups: dict[tuple[int, bool], uc.Group] = {}
        self._sizes: set[int] = set()

    def set_up(self) -> Outcome:
        job, modules = self._job, modules_of(self._job.framework)
        module = modules[self._rank % len(modules)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            kit = kit_for(module, self._device)
        if not (count := kit.device_count()):
            return Outcome(Verdict.SKIPPED, f"{module} has no {self._device} device")
        kit.use_device(self._rank % count)
        if self._device == "cuda" and count < job.ranks:
            # NCCL lets ranks share a GPU only if each seems to be a host.
            os.environ["NCCL_HOSTID"] = f"{Path(job.folder).name}-{self._rank}"
        if reason := self._backend.unavailable():
            return Outcome(Verdict.FAILED, f"{job.backend} is unavailable: {reason}")
        # Cases get only groups split from these two, so no failure reaches them.
        plain = uc.init(timeout=_PATIENCE * job.timeout + _IMPORT_SECONDS).split(0)
        assert plain is not None
        self._roots = plain, uc.init(deterministic=True)
        if reason := self._backend.unfit(plain._owner.planner.peers):
            return Outcome(Verdict.FAILED, f"{job.backend} cannot serve these ranks: {reason}")
        return Outcome(Verdict.PASSED)

    def run(self, case: Case) -> Outcome:
        size = case.size_within(self._job.ranks)
        assert size is not None
        if size not in self._sizes:
            self._sizes.add(size)
            for deterministic, root in zip((False, True), self._roots, strict=True):
                if group := root.split(0 if self._rank < size else None):
                    self._groups[size, deterministic] = group
        if self._rank >= size:
            return Outcome(Verdict.SKIPPED)
        me = Rank(self._rank, Team(self._job.framework, size), self._device, self._groups)
        case.body(me, **case.arguments)
        for key in sorted(me.used):
            self._groups[key].check()
        return Outcome(Verdict.PASSED if me.used else Verdict.LOCAL)

    def refusal(self) -> str | None:
        """Why the backend would not connect a group of the cases, or a pair in one."""
        planners = [p for g in self._groups.values() for p in g._owner.planners()]
        return next(filter(None, (p._unconnectable.get(self._job.backend) for p in planners)), None)

    def settle(self, failed: bool) -> None:
        """Collective. After a failure on any rank, the next case gets new groups."""
        if failed:
            self._close_groups()  # or peers would wait for this rank
        if any(self._roots[0]._owner.planner.peers.gather(failed)):
            self._close_groups()

    def _close_groups(self) -> None:
        self._sizes.clear()
        while self._groups:
            self._groups.popitem()[1].close()


def _outcome_of(error: Exception, rank: int) -> Outcome:
    if isinstance(error, uc.UnsupportedError) and "no backend can run" in str(error):
        first, *reasons = str(error).split("\n")
        backend = os.environ["UNICOMM_BACKENDS"]
        own = [line for line in reasons if f" on {backend}." in line or "no backend" in line]
        return Outcome(Verdict.NOT_OFFERED, "\n".join([first, *dict.fromkeys(own)]))
    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if "_conformance/cases" in frame.filename][-1:]
    if not isinstance(error, AssertionError):
        shown += [frame for frame in frames[-1:] if frame not in shown]
    detail = f"rank {rank}: {explain(error)}\n{''.join(traceback.format_list(shown))}".strip()
    lost = isinstance(error, uc.PeerLostError) or "PeerLostError" in str(error)  # Paddle wraps it
    return Outcome(Verdict.ABANDONED if lost else Verdict.FAILED, detail)


def main(job: Job) -> None:
    rank = int(next(os.environ[name] for name in _RANK_VARIABLES if name in os.environ))
    # The planner then refuses every other backend, so none can stand in for this one.
    os.environ["UNICOMM_BACKENDS"] = job.backend
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    stack = os.open(job.stack_file(rank), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    runner, cases = _Runner(job, rank), {case.name: case for case in CASES}
    for step in (SET_UP, *job.cases):
        seconds = job.timeout + _IMPORT_SECONDS * (step == SET_UP)
        faulthandler.dump_traceback_later(seconds, file=stack, exit=True)
        try:
            outcome = runner.set_up() if step == SET_UP else runner.run(cases[step])
        except Exception as error:
            outcome = _outcome_of(error, rank)
            if outcome.verdict == Verdict.NOT_OFFERED and (reason := runner.refusal()):
                outcome = Outcome(Verdict.UNCONNECTED, f"{job.backend} did not connect: {reason}")
        job.record(rank, step, outcome)
        if step == SET_UP:
            if outcome.verdict != Verdict.PASSED:
                return
            continue
        faulthandler.dump_traceback_later(_PATIENCE * job.timeout, file=stack, exit=True)
        try:
            runner.settle(outcome.verdict > Verdict.PASSED)
        except uc.PeerLostError:
            return  # the command starts new ranks for the remaining cases


if __name__ == "__main__":
    main(Job.load(sys.argv[1]))
