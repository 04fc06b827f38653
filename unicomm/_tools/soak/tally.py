"""What a soak has found, as JSON and as a table."""

from __future__ import annotations

import enum
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..terminal import console, note, table
from .board import Phase

_MAX_PRINTED = 20
_MAX_KEPT = 1000


class Fault(enum.Enum):
    WRONG = "wrong_results"
    HANG = "hangs"
    BLAME = "wrong_blames"
    OTHER = "other_errors"


_LABELS = {
    Fault.WRONG: "Wrong results",
    Fault.HANG: "Hangs",
    Fault.BLAME: "Survivors that named the wrong rank",
    Fault.OTHER: "Ranks that raised something else or crashed",
}
_LANDINGS = {Phase.BETWEEN: "between ops", Phase.OP: "inside an op", Phase.SPLIT: "inside split"}
_QUANTILES = {"median": 0.5, "p99": 0.99, "worst": 1}


class Goal(NamedTuple):
    ops: int
    kills: int
    interrupts: int
    stops: int


@dataclass
class Tally:
    seed: int
    ranks: int
    first: int
    ops: int = 0
    ops_after_shrink: int = 0
    #: Kills, by what the victim was doing.
    landings: Counter[Phase] = field(default_factory=Counter)
    interrupts: int = 0
    stops: int = 0
    #: The survivors that named a stopped rank. They took a timeout, so they are no detections.
    named_after_stops: int = 0
    #: Seconds from a kill or an interrupt to a survivor's error.
    detections: list[float] = field(default_factory=list)
    counts: Counter[Fault] = field(default_factory=Counter)
    faults: list[dict[str, str | None]] = field(default_factory=list)
    #: The user ended the soak with Ctrl-C.
    interrupted: bool = False
    _wrong_ops: set[str] = field(default_factory=set)

    @property
    def kills(self) -> int:
        return self.landings.total()

    def add(self, fault: Fault, text: str, traceback: str | None = None) -> None:
        self.counts[fault] += 1
        if self.counts[fault] <= _MAX_PRINTED:
            note(f"{_LABELS[fault].lower()}: {text}")
        if self.counts[fault] <= _MAX_KEPT:
            self.faults.append({"kind": fault.value, "text": text, "traceback": traceback})

    def add_wrong(self, op: str, text: str) -> None:
        """An op counts once, however many ranks got it wrong."""
        if op not in self._wrong_ops:
            self._wrong_ops.add(op)
            self.add(Fault.WRONG, f"{op} {text}")

    def results(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "ranks": self.ranks,
            "first": self.first,
            "ops": self.ops,
            "ops_after_shrink": self.ops_after_shrink,
            "kills": self.kills,
            "kills_by_moment": {label: self.landings[p] for p, label in _LANDINGS.items()},
            "interrupts": self.interrupts,
            "stops": self.stops,
            "named_after_stops": self.named_after_stops,
            **{fault.value: self.counts[fault] for fault in Fault},
            "detections": len(self.detections),
            "detection_seconds": self._detection_seconds(),
            "interrupted": self.interrupted,
            "faults": self.faults,
        }

    def show(self, seconds: float) -> None:
        summary = table(f"Seed {self.seed}, {self.ranks} ranks, {seconds:.0f} s", [""], [""])
        summary.show_header = False
        counts = {
            "Ops verified": self.ops,
            "Ops verified after a shrink": self.ops_after_shrink,
            "Kills": self.kills,
            **{f"  {label}": self.landings[phase] for phase, label in _LANDINGS.items()},
            "Interrupts": self.interrupts,
            "Stops": self.stops,
            **{label: self.counts[fault] for fault, label in _LABELS.items()},
            "Survivors that named the stopped rank": self.named_after_stops,
            "Survivors that named the lost rank": len(self.detections),
        }
        for label, count in counts.items():
            summary.add_row(label, f"{count:,}")
        for label, time in self._detection_seconds().items():
            summary.add_row(f"  detection time, {label}", f"{time * 1e3:.0f} ms")
        console().print(summary)

    def _detection_seconds(self) -> dict[str, float]:
        times = sorted(self.detections)
        return {
            name: times[math.ceil(q * len(times)) - 1] for name, q in _QUANTILES.items() if times
        }
