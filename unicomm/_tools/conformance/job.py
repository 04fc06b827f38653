"""What the command and its ranks tell each other, through files that outlast a crash."""

from __future__ import annotations

import enum
import json
from pathlib import Path
from typing import NamedTuple


class Verdict(enum.IntEnum):
    """A case gets the highest of its ranks' verdicts."""

    SKIPPED = 0
    #: Passed without the backend, as a local op does.
    LOCAL = 1
    PASSED = 2
    #: Failed only because a peer had gone.
    ABANDONED = 3
    NOT_OFFERED = 4
    #: The backend refused to connect the case's ranks.
    UNCONNECTED = 5
    FAILED = 6


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


#: The step before the first case.
SET_UP = "set-up"


class Job(NamedTuple):
    folder: str
    backend: str
    framework: str
    ranks: int
    timeout: float
    cases: list[str]

    def save(self) -> str:
        (path := Path(self.folder, "job")).write_text(json.dumps(self))
        return str(path)

    @classmethod
    def load(cls, path: str) -> Job:
        return cls(*json.loads(Path(path).read_text()))

    def record(self, rank: int, step: str, outcome: Outcome) -> None:
        with Path(self.folder, f"outcomes{rank}").open("a") as file:
            print(json.dumps([step, *outcome]), file=file)

    def outcomes(self, rank: int) -> dict[str, Outcome]:
        lines = _text(Path(self.folder, f"outcomes{rank}")).split("\n")[:-1]
        return {step: Outcome(Verdict(n), detail) for step, n, detail in map(json.loads, lines)}

    def stack_file(self, rank: int) -> Path:
        """Where faulthandler writes if the rank crashes or hangs."""
        return Path(self.folder, f"stack{rank}")

    def stack(self, rank: int) -> str:
        return _text(self.stack_file(rank))


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
