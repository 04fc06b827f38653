"""Finds the measured crossovers that apply to a group, and has its ranks agree on them."""

from __future__ import annotations

import functools
import warnings
from pathlib import Path
from typing import NamedTuple

from .._contracts.backend import Call
from .._contracts.spec import Device
from .._registry.plugins import registry
from .._system.machine import cpu_name, cuda_names
from .._system.settings import env_text
from .._transport.peers import Peers
from .tuning_file import BadFile, Range, location, read


def tuned_ops(device_type: str) -> tuple[str, ...]:
    """On CPU the other collectives have one implementation."""
    if device_type == "cuda":
        return "all_reduce", "all_gather", "reduce_scatter", "broadcast"
    return ("all_reduce",)


class Table(NamedTuple):
    path: str
    #: By op. The defaults apply to the others.
    ranges: dict[str, list[Range]]
    #: Why the file was ignored.
    problem: str | None = None

    def fastest(self, call: Call) -> str | None:
        nbytes = max(call.inputs[0].nbytes, call.outputs[0].nbytes)  # the same on all ranks
        ranges = self.ranges.get(call.op, ())
        fitting = (r for r in ranges if r["max_bytes"] is None or nbytes <= r["max_bytes"])
        return next((r["implementation"] for r in fitting), None)


def local_table(device: Device, ranks: int) -> Table:
    path = location()
    try:
        return Table(str(path), _ranges(path, device, ranks))
    except BadFile as error:
        return Table(str(path), {}, f"the tuning file {path} is ignored: {error}")


def agreed_table(peers: Peers, device: Device) -> Table:
    """Collective: rank 0's table. The others' files are not read."""
    mine = local_table(device, peers.size) if peers.rank == 0 else None
    table = Table(*peers.gather(mine)[0])
    if mine and mine.problem:
        _warn_once(mine.problem)
    return table


def candidates(op: str, device_type: str) -> list[str]:
    """The labels that a table for the op and device type may name, by priority."""
    backends = {name for name, b in registry().backends.items() if b.device_type == device_type}
    found = registry().implementations
    return [each.label for each in found if each.op == op and each.backend in backends]


def hardware(device: Device) -> str:
    """The model's name. Asking about a GPU starts CUDA, after which a fork cannot use it."""
    return cuda_names()[device.ordinal] if device.type == "cuda" else cpu_name()


def _ranges(path: Path, device: Device, ranks: int) -> dict[str, list[Range]]:
    entries = read(path)
    if entries is None and env_text("UNICOMM_TUNING"):
        raise BadFile("UNICOMM_TUNING names it, but it does not exist")
    ops = tuned_ops(device.type)
    entries = [e for e in entries or () if e["op"] in ops and e["device"] == device.type]
    if not entries:
        return {}
    model, measured = hardware(device), sorted({entry["hardware"] for entry in entries})
    if model not in measured:
        raise BadFile(
            f"it was measured on {', '.join(map(repr, measured))}, not on this {model!r}; "
            f"run `unicomm tune -n {ranks}`"
        )
    ranges: dict[str, list[Range]] = {}
    for entry in entries:
        if (entry["hardware"], entry["ranks"]) == (model, ranks):
            ranges.setdefault(entry["op"], entry["ranges"])
    for op, items in ranges.items():
        known = candidates(op, device.type)
        for item in items:
            if item["implementation"] not in known:
                raise BadFile(f"{item['implementation']!r} is none of {', '.join(known)}")
    return ranges


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"unicomm uses its defaults, as {problem}", RuntimeWarning, stacklevel=1)
