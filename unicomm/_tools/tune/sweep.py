"""Verifies and times each candidate at each size, and turns the times into ranges."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any, Protocol

import unicomm as uc

from ..._contracts.spec import Device
from ..._planning.tuning import Table, candidates
from ..._planning.tuning_file import Range

_ROUNDS = 3
# Without a margin, noise would split a tie into many ranges.
_MARGIN = 1.05

#: Microseconds a call, by size and then by candidate in order of priority.
Times = dict[int, dict[str, float]]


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


def sweep(rig: Rig, op: str) -> tuple[Times, dict[str, int]]:
    """The times of the right candidates, and the size at which each other one went wrong."""
    times: Times = {}
    wrong: dict[str, int] = {}
    for nbytes in rig.sizes:
        rig.load(op, nbytes)
        samples: dict[str, list[float]] = {}
        for label in candidates(op, rig.device.type) * _ROUNDS:  # in turns: drift hits all
            if label in wrong or not _runs(rig, op, label):
                continue
            if all(rig.gather(rig.is_right())):
                samples.setdefault(label, []).append(max(rig.gather(rig.microseconds())))
                if all(rig.gather(rig.is_right())):  # a race may show only in calls back to back
                    continue
            wrong[label] = nbytes
        times[nbytes] = {label: statistics.median(values) for label, values in samples.items()}
    right = {n: {k: v for k, v in row.items() if k not in wrong} for n, row in times.items()}
    return {nbytes: row for nbytes, row in right.items() if row}, wrong


def crossovers(times: Times) -> list[Range]:
    ranges: list[Range] = []
    for nbytes, row in times.items():
        tied = [label for label, time in row.items() if time <= min(row.values()) * _MARGIN]
        if ranges and ranges[-1]["implementation"] in tied:
            ranges[-1]["max_bytes"] = nbytes
        else:
            ranges.append({"max_bytes": nbytes, "implementation": tied[0]})
    ranges[-1]["max_bytes"] = None
    return ranges


def _runs(rig: Rig, op: str, label: str) -> bool:
    """Puts the candidate first and makes a call. Returns whether the candidate took it."""
    for group in rig.groups:
        only = Table("", {op: [{"max_bytes": None, "implementation": label}]})
        group._owner.planner.tables[rig.device.type] = only
        group._owner.forget_plans()
    try:
        rig.run()
    except uc.UnsupportedError:
        return False
    # Only after the call is it known whether the backend connects.
    return uc.explain(op, rig.inputs[0], group=rig.groups[0]).implementation == label
