"""The ways to get a first group: from the launcher, or from another library's group."""

from __future__ import annotations

import functools
import math
import numbers
import os
import secrets
import threading

from .._contracts.errors import UnsupportedError, name_ranks
from .._contracts.framework import NativeGroup
from .._contracts.network import Network, Rendezvous
from .._discovery.launchers import Job, find_job
from .._discovery.placement import Placement, first_alike, meet, place
from .._registry.plugins import registry
from . import lifetime
from .forming import needs_network, require_size
from .group import Group

_DEFAULT_TIMEOUT_SECONDS = 600

_lock = threading.RLock()
_world: Group | None = None
_world_process = 0
#: By id. Each entry keeps its object alive, so that the id is not reused.
_adopted: dict[int, tuple[object, Group]] = {}
#: The jobs whose launcher did not say so, but whose ranks were found to share a host.
_on_one_host: set[Rendezvous] = set()


def init(*, timeout: float | None = None, deterministic: bool = False) -> Group:
    """Joins the job that the launcher started, or a group of one if there is no launcher.

    `timeout` bounds every wait, in seconds; its default is `UNICOMM_TIMEOUT`, else 600.
    `deterministic` keeps unicomm's order of summation on every backend. A second call returns the
    same group, with any setting that it names applied.
    """
    global _world, _world_process
    seconds = _seconds("init", timeout)
    with _lock:
        _world = _world and _world._latest()
        # A forked child keeps the parent's unusable group rather than join in the parent's place.
        if _world is None or (_world._owner.ended and _world_process == os.getpid()):
            _world = _join(find_job(), seconds, bool(deterministic))
            _world_process = os.getpid()
        else:
            _world._owner.require_open()
            _world._owner.apply_settings(None if timeout is None else seconds, deterministic)
        return _world


def adopt(native: object, *, timeout: float | None = None, deterministic: bool = False) -> Group:
    """The group for a torch ProcessGroup or 1-D DeviceMesh, a Paddle Group or an mpi4py Comm.

    The first call for a native group is collective. The settings are those of `init`.
    """
    seconds = _seconds("adopt", timeout)
    if isinstance(native, tuple):
        native = resolve(native)
    with _lock:
        group = native if isinstance(native, Group) else _cached(native)
        if group is None:
            described: NativeGroup | None = registry().manager.hook.unicomm_adopt(native=native)
            if described is None:
                raise TypeError(
                    "group must be a unicomm Group, a tuple of ranks, a torch ProcessGroup or "
                    f"DeviceMesh, a Paddle Group or an mpi4py Comm, not {type(native).__name__}"
                )
            group = _cached(described.owner) or _beside(described, seconds, bool(deterministic))
            for stale in [key for key, (_, old) in _adopted.items() if old._latest()._owner.ended]:
                del _adopted[stale]
            for owner in (native, described.owner):
                _adopted[id(owner)] = owner, group
        group._owner.apply_settings(None if timeout is None else seconds, deterministic)
        return group


def resolve(group: object) -> Group:
    """The group that an op's `group=` stands for."""
    if group is None:
        return _world if _world and not _world._owner.ended else init()
    if isinstance(group, tuple):
        return resolve(None).subgroup(group)
    return group if isinstance(group, Group) else _cached(group) or adopt(group)


def _cached(native: object) -> Group | None:
    _, group = _adopted.get(id(native), (None, None))
    group = group and group._latest()
    return group if group and not group._owner.ended else None


def _join(job: Job, timeout: float, deterministic: bool) -> Group:
    require_size(job.size)
    key, placement, where = job.key, None, job.rendezvous
    if where and job.size > 1:
        engine = "mpi" if where.kind == "mpi" else "gloo"
        if needs_network(job.spans_hosts is not False and where not in _on_one_host, engine):
            try:
                key, placement = meet(_network(where), job.rank, job.size, timeout)
            except UnsupportedError:
                if job.spans_hosts is not None:  # else the ranks may well be on this host
                    raise
    group = Group(key, job.rank, job.size, timeout, deterministic, job.poll, placement)
    if where and placement and not group._owner.placement:  # the program may want the store's port
        _on_one_host.add(where)
        _network.cache_clear()
        del placement
        group._owner.planner.peers.gather(None)
    return _keeping_the_store(group)


def _keeping_the_store(group: Group) -> Group:
    if group._owner.placement and group._owner.placement.network.holds_store:
        lifetime.before_leaving(group._owner.placement.network, group._owner.monitor.outlast)
    return group


@functools.cache  # rank 0 may hold the store, which must outlive a first group
def _network(where: Rendezvous) -> Network:
    network: Network | None = registry().manager.hook.unicomm_network(rendezvous=where)
    if network is None:
        raise UnsupportedError(
            f"init: this launcher's hosts meet through {where.kind}; "
            f"install unicomm's `{where.kind}` extra"
        )
    return network


def _beside(native: NativeGroup, timeout: float, deterministic: bool) -> Group:
    require_size(native.size)
    wanted = native.network is not None and any(needs_network(False, e) for e in ("gloo", "mpi"))
    mine = f"{place()}{secrets.token_hex(16)}{wanted:d}".encode()
    joined = native.all_gather(mine) if native.size > 1 else mine
    cards = [joined[at : at + len(mine)].decode() for at in range(0, len(joined), len(mine))]
    hosts, placement = first_alike([card[:32] for card in cards]), None
    if native.size > 1 and (any(hosts) or all(card[-1] == "1" for card in cards)):
        if native.network is None:
            strangers = [rank for rank, host in enumerate(hosts) if host]
            raise UnsupportedError(
                f"adopt: {name_ranks(strangers)} cannot share memory with rank 0, "
                "and this kind of group offers no network",
                strangers,
            )
        placement = Placement(native.network(), [*range(native.size)], hosts)
    key = cards[0][32:64]
    group = Group(key, native.rank, native.size, timeout, deterministic, placement=placement)
    return _keeping_the_store(group)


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
