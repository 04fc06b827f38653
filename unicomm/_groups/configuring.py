"""`Group.configure`: settings that all ranks change together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._contracts.arguments import integer
from .._system.clock import wait_until
from .._system.settings import split_names
from . import carriers
from .owner import CallOwner

#: A started message that takes longer is waiting for the peer's call.
_MESSAGE_SECONDS = 1.0
#: OpenMP ends the process if it cannot start a thread.
_MAX_THREADS = 1024


def configure(
    owner: CallOwner, backends: str | Sequence[str] | None, max_sms: int | None, threads: int | None
) -> None:
    checked: dict[str, Any] = {}

    def check() -> str:
        checked["backends"] = None if backends is None else _chosen(owner, backends)
        checked["max_sms"] = _count("max_sms", max_sms)
        checked["threads"] = _count("threads", threads, _MAX_THREADS)
        shown = {name: ",".join(v) if isinstance(v, list) else v for name, v in checked.items()}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items() if value is not None)

    def work() -> None:
        owner.planner.peers._barrier()  # it compares the arguments across hosts too
        if backends is not None:
            _require_no_message_under_way(owner)
        owner.configure(**checked)

    owner.collective("configure", check, work)
    carriers.set_limits(owner, checked["max_sms"], checked["threads"])


def _count(name: str, value: object, most: float = math.inf) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value}")
    if (count := integer(name, value)) < 1:
        raise ValueError(f"{name} must be 1 or more, not {count}")
    if count > most:
        raise ValueError(f"{name} must be at most {most}, not {count}")
    return count


def _chosen(owner: CallOwner, backends: object) -> list[str]:
    parts = [backends] if isinstance(backends, str) else backends
    if not isinstance(parts, list | tuple | set) or not all(isinstance(p, str) for p in parts):
        raise TypeError(f"backends must be a list of names, or one string, not {backends!r}")
    names = sorted({name for part in parts for name in split_names(part)})
    known = owner.planner.capabilities.installed_backends()
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"no rank has a backend {unknown[0]!r}; there are {', '.join(sorted(known))}"
        )
    return names


def _require_no_message_under_way(owner: CallOwner) -> None:
    """Collective. A send on one backend would never meet a recv on another."""
    lanes = owner.lanes.each()  # started messages count only once they have begun
    wait_until(lambda: not any(lane.backlog for lane in lanes), _MESSAGE_SECONDS)
    mine = [[lane.op, lane.peer, lane.count] for lane in lanes]
    counts = {
        (rank, op, peer): count
        for rank, told in enumerate(owner.planner.peers.gather(mine))
        for op, peer, count in told
    }
    for (rank, op, peer), count in counts.items():
        if count > counts.get((peer, "recv" if op == "send" else "send", rank), 0):
            src, dst = (rank, peer) if op == "send" else (peer, rank)
            owner.settle()  # every rank finds the same
            raise ValueError(
                f"configure: rank {dst} has yet to receive a message from rank {src}, "
                "so the backends cannot change"
            )
