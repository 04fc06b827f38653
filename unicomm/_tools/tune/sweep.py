"""Verifies and times each candidate at each size, and turns the times into ranges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import unicomm as uc

from ..._contracts.spec import Device
from ..._planning.tuning import Table, candidates, local_table
from ..._planning.tuning_file import Range

# Of two equal candidates, noise puts all of one's five times below the other's once in 252 sweeps.
_PASSES = 5
_MARGIN = 1.05

#: Microseconds a call in each pass, by size and then by candidate in order of priority.
Times = dict[int, dict[str, list[float]]]


class Rig(Protocol):
    """Ranks with a message. The methods are collective."""

    device: Device
    sizes: Sequence[int]
    #: The ranks in this process, and an input for each.
    groups: list[uc.Group]
    inputs: list[Any]

    def load(self, op: str, nbytes: int) -> None:
        """Makes inputs of small integers, whose sum is exact in any order."""

    def run(self) -> None:
        """Spoils the outputs and makes one call."""

    def is_right(self) -> bool:
        """Whether this process's outputs equal the dense result."""

    def microseconds(self) -> float:
        """Spoils the outputs and times many calls."""

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, by a path that no candidate carries."""


class Sweep(NamedTuple):
    #: Of the candidates that were right.
    times: Times
    #: By size: the candidate that a job would use now.
    in_use: dict[int, str | None]
    #: The size at which each other candidate went wrong.
    wrong: dict[str, int]


def sweep(rig: Rig, op: str) -> Sweep:
    """Goes through all sizes several times, so that a spell of load spoils one sample of each."""
    times: Times = {nbytes: {} for nbytes in rig.sizes}
    in_use: dict[int, str | None] = {}
    wrong: dict[str, int] = {}
    present = local_table(rig.device, rig.groups[0].size)
    for nbytes in [*rig.sizes] * _PASSES:
        rig.load(op, nbytes)
        if nbytes not in in_use:
            in_use[nbytes] = _run_under(present, rig, op)
        for label in candidates(op, rig.device.type):
            only = Table("", {op: [{"max_bytes": None, "implementation": label}]})
            if label in wrong or _run_under(only, rig, op) != label:
                continue
            if all(rig.gather(rig.is_right())):
                times[nbytes].setdefault(label, []).append(max(rig.gather(rig.microseconds())))
                if all(rig.gather(rig.is_right())):  # a race may show only in calls back to back
                    continue
            wrong[label] = nbytes
    right = {n: {k: v for k, v in row.items() if k not in wrong} for n, row in times.items()}
    return Sweep({nbytes: row for nbytes, row in right.items() if row}, in_use, wrong)


def crossovers(times: Times, in_use: Mapping[int, str | None]) -> list[Range]:
    """A candidate takes a size only if its worst time beats the best of the one in use."""
    ranges: list[Range] = []
    for nbytes, row in times.items():
        kept = label if (label := in_use[nbytes]) and label in row else next(iter(row))
        better = [label for label in row if max(row[label]) * _MARGIN < min(row[kept])]
        chosen = min(better, key=lambda label: max(row[label]), default=kept)
        if ranges and ranges[-1]["implementation"] == chosen:
            ranges[-1]["max_bytes"] = nbytes
        else:
            ranges.append({"max_bytes": nbytes, "implementation": chosen})
    ranges[-1]["max_bytes"] = None
    return ranges


def _run_under(table: Table, rig: Rig, op: str) -> str | None:
    """Makes a call under that table. Returns the candidate that took it."""
    for group in rig.groups:
        group._owner.planner.tables[rig.device.type] = table
        group._owner.forget_plans()
    try:
        rig.run()
    except uc.UnsupportedError:
        return None
    # Only after the call is it known whether the backend connects.
    return uc.explain(op, rig.inputs[0], group=rig.groups[0]).implementation
