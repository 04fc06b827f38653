"""The ways to get a first group: from the launcher, or from another library's group."""

from __future__ import annotations

import hashlib
import math
import numbers
import os
import secrets
import threading
from pathlib import Path

from ._errors import UnsupportedError, name_ranks
from ._framework import NativeGroup
from ._group import Group
from ._launchers import find_job
from ._registry import registry

_DEFAULT_TIMEOUT_SECONDS = 600

_lock = threading.RLock()
_world: Group | None = None
_world_process = 0
#: By id. Each entry keeps its object alive, so that the id is not reused.
_adopted: dict[int, tuple[object, Group]] = {}


def init(*, timeout: float | None = None, deterministic: bool = False) -> Group:
    """Joins the job that the launcher started, or a group of one if there is no launcher.

    `timeout` bounds every wait, in seconds; its default is `UNICOMM_TIMEOUT`, else 600.
    `deterministic` keeps unicomm's order of summation on every backend. A second call returns the
    same group, with any setting that it names applied.
    """
    global _world, _world_process
    seconds = _seconds("init", timeout)
    with _lock:
        # A forked child keeps the parent's unusable group rather than join in the parent's place.
        if _world is None or (_world._ended and _world_process == os.getpid()):
            _world = Group(*find_job(), seconds, bool(deterministic))
            _world_process = os.getpid()
        else:
            _world._require_open()
            _world._configure(None if timeout is None else seconds, deterministic)
        return _world


def adopt(native: object, *, timeout: float | None = None, deterministic: bool = False) -> Group:
    """The group for a torch ProcessGroup or 1-D DeviceMesh, a Paddle Group or an mpi4py Comm.

    The first call for a native group is collective. The settings are those of `init`.
    """
    seconds = _seconds("adopt", timeout)
    with _lock:
        group = native if isinstance(native, Group) else _cached(native)
        if group is None:
            described: NativeGroup | None = registry().manager.hook.unicomm_adopt(native=native)
            if described is None:
                raise TypeError(
                    "group must be a unicomm Group, a torch ProcessGroup or DeviceMesh, a Paddle "
                    f"Group or an mpi4py Comm, not {type(native).__name__}"
                )
            group = _cached(described.owner) or Group(
                _agree_on_key(described),
                described.rank,
                described.size,
                seconds,
                bool(deterministic),
            )
            for owner in (native, described.owner):
                _adopted[id(owner)] = owner, group
        group._configure(None if timeout is None else seconds, deterministic)
        return group


def resolve(group: object) -> Group:
    """The group that an op's `group=` stands for."""
    if group is None:
        return _world if _world and not _world._ended else init()
    return group if isinstance(group, Group) else _cached(group) or adopt(group)


def _cached(native: object) -> Group | None:
    _, group = _adopted.get(id(native), (None, None))
    return group if group and not group._ended else None


def _agree_on_key(native: NativeGroup) -> str:
    # Ranks can meet if they share a kernel, a network namespace and a user. A hostname says less.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    place = f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{os.geteuid()}"
    mine = hashlib.sha256(place.encode()).digest() + secrets.token_bytes(32)
    joined = native.all_gather(mine) if native.size > 1 else mine
    strangers = [r for r in range(native.size) if joined[64 * r : 64 * r + 32] != joined[:32]]
    if strangers:
        raise UnsupportedError(
            f"adopt: {name_ranks(strangers)} cannot share memory with rank 0, "
            "and a group must be on one host",
            strangers,
        )
    return joined[32:64].hex()


def _seconds(op: str, timeout: object) -> float:
    name, value = "timeout", timeout
    if timeout is None:
        name = "UNICOMM_TIMEOUT"
        value = os.environ.get(name) or _DEFAULT_TIMEOUT_SECONDS
    elif not isinstance(timeout, numbers.Real):
        raise TypeError(f"{op}: timeout must be a number of seconds, not {timeout!r}")
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e9:
        raise ValueError(f"{op}: {name} must be above 0 and at most 1e9 seconds, not {value!r}")
    return seconds
