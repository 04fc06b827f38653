"""The environments with which this process and its ancestors were started."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from .._system.interrupts import ignoring

# Any other error is this rank's own, and to ignore it would give it another view than its peers.
_HIDDEN = FileNotFoundError, PermissionError, ProcessLookupError


class Ancestor(NamedTuple):
    name: str
    #: Empty if it is another user's, or if the process has overwritten it with a title.
    environment: dict[str, str]


def ancestors() -> list[Ancestor]:
    """The parent, its parent and so on, up to the first whose environment cannot be read."""
    found, pid = [], os.getppid()
    with ignoring(*_HIDDEN):
        while pid:
            status = Path(f"/proc/{pid}/stat").read_text(errors="replace")
            name, _, fields = status.partition("(")[2].rpartition(")")
            found.append(Ancestor(name, first_environment(pid)))
            pid = int(fields.split()[1]) if found[-1].environment else 0
    return found


def first_environment(pid: int | str) -> dict[str, str]:
    """It lacks whatever the process has set since."""
    with ignoring(*_HIDDEN):
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
        return dict(entry.split("=", 1) for entry in entries if "=" in entry)
    return {}
