"""Groups that stand beside another library's, and follow them."""

from __future__ import annotations

import secrets
import threading
import weakref
from collections.abc import Callable

from .._contracts.errors import UnsupportedError, name_ranks
from .._contracts.framework import NativeGroup
from .._discovery.launchers import job_rank
from .._discovery.placement import Placement, first_alike, place
from .._registry.plugins import registry
from .._system.descriptors import fill_standard_streams
from . import carriers, lifetime
from .dry_run import DryGroup
from .forming import needs_network, require_size
from .group import Group
from .timeouts import default_timeout

_lock = threading.RLock()
#: By the id of a native object. Threads may adopt different ones, in another order on each rank.
_forming: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
#: By the id of a native object: a reference that shows whether the id is still its, and its group.
_adopted: dict[int, tuple[Callable[[], object], Group]] = {}


def adopted(native: object) -> Group | None:
    """The open group that the object already has."""
    entry = _adopted.get(id(native))
    if entry is None or entry[0]() is not native:
        return None
    group = entry[1]._latest()
    return None if group._owner.ended else group


def adopt_native(native: object, timeout: float | None, deterministic: bool) -> Group:
    """Collective, unless the object has an open group."""
    if (group := adopted(native)) is None:
        described = describe(native)
        with _lock:
            forming = _forming.setdefault(id(described.owner), threading.RLock())
        with forming:
            group = adopted(described.owner) or _form_beside(described, timeout, deterministic)
            with _lock:
                _forget_stale()
                for each in (native, described.owner):
                    _adopted[id(each)] = _reference(each), group
    carriers.apply_settings(group._owner, timeout, deterministic)
    return group


def describe(native: object) -> NativeGroup:
    described: NativeGroup | None = registry().manager.hook.unicomm_adopt(native=native)
    if described is None:
        raise TypeError(
            "group must be a unicomm Group, a tuple of ranks, a torch ProcessGroup or "
            f"DeviceMesh, a Paddle Group or an mpi4py Comm, not {type(native).__name__}"
        )
    return described


def _reference(native: object) -> Callable[[], object]:
    """Weak, if the object's type allows that."""
    return weakref.ref(native) if type(native).__weakrefoffset__ else lambda: native


def _forget_stale() -> None:
    # An object that has been collected has not destroyed its group: `adopt(comm.Dup())` goes on.
    for key, (reference, group) in list(_adopted.items()):
        if reference() is None or group._latest()._owner.ended:
            del _adopted[key]


def _form_beside(native: NativeGroup, timeout: float | None, deterministic: bool) -> Group:
    require_size(native.size)
    seconds = timeout or default_timeout("adopt", native.timeout)
    fill_standard_streams()
    if native.pretended_ranks:
        group: Group = DryGroup(native.rank, native.pretended_ranks, seconds, deterministic)
    else:
        key, placement = _meet(native)
        number = job_rank(native.rank) if native.job_rank is None else native.job_rank
        settings = seconds, deterministic
        group = Group(
            key, native.rank, native.size, *settings, placement=placement, job_rank=number
        )
        lifetime.keep_store_for(group._owner)
    if native.carrier:
        carriers.add(group._owner, native.carrier._owner, range(native.size))
    if native.on_destroy:
        native.on_destroy(lambda: group._latest().close())
    return group


def _meet(native: NativeGroup) -> tuple[str, Placement | None]:
    """Collective: a key that no other group has, and where the ranks are if that matters."""
    wanted = native.network is not None and any(needs_network(False, e) for e in ("gloo", "mpi"))
    mine = f"{place()}{secrets.token_hex(16)}{wanted:d}".encode()
    joined = native.all_gather(mine) if native.size > 1 else mine
    cards = [joined[at : at + len(mine)].decode() for at in range(0, len(joined), len(mine))]
    key, hosts = cards[0][32:64], first_alike([card[:32] for card in cards])
    if native.size == 1 or not (any(hosts) or all(card[-1] == "1" for card in cards)):
        return key, None
    if native.network is None:
        strangers = [rank for rank, host in enumerate(hosts) if host]
        raise UnsupportedError(
            f"adopt: {name_ranks(strangers)} cannot share memory with rank 0, "
            "and this kind of group offers no network",
            strangers,
        )
    return key, Placement(native.network(), [*range(native.size)], hosts)
