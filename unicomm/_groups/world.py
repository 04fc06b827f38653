"""The default group: all ranks of this process's job."""

from __future__ import annotations

import os
import threading
import time

from .._contracts.errors import UnsupportedError
from .._discovery.launchers import find_job
from .._discovery.nesting import names_several, outer_settings
from .._discovery.variables import signs_of_other_ranks
from .._registry.plugins import registry
from .._system.log import log
from . import carriers
from .adopting import adopt_native, describe
from .group import Group
from .launched import join_job
from .timeouts import default_timeout, given_timeout

# No framework sets up a world of several processes in this time.
_QUICKER_THAN_JOINING_SECONDS = 50e-6

_lock = threading.RLock()
_world: Group | None = None
_world_process = 0
#: Nothing named other ranks when the default group was made. Something may yet.
_is_alone = False
_last_asked = 0.0
#: The timeout that `init` has been given for the default group.
_given_timeout: float | None = None


def init(*, timeout: float | None = None, deterministic: bool = False) -> Group:
    """Returns the default group, which holds all ranks of this job. Every rank must call it.

    The job is the one that a launcher started, or else torch's or Paddle's initialised world. With
    neither, the group has one rank until there is such a job or world. A second call returns the
    same group, and applies any setting that it names.

    Args:
        timeout: The longest that any wait may take, in seconds. Time for which the job was
            suspended does not count. By default `UNICOMM_TIMEOUT`, else 600.
        deterministic: Keeps unicomm's order of summation on every backend, NCCL included.

    Returns:
        The group that ops use when they get no `group`.

    Raises:
        UnsupportedError: The variables of several launchers disagree, or are incomplete.
        CommTimeoutError: A rank did not join in time.
        PeerLostError: A rank met an error of its own in set-up, such as an `OSError`, or ended. Of
            one that had not yet reached the others, only `unicomm run` can tell.

    Examples:
        >>> uc.init()
        <unicomm.Group rank 0 of 2>
    """
    global _world, _world_process, _is_alone, _given_timeout
    seconds = given_timeout("init", timeout)
    with _lock:
        world = _world and _world._latest()
        # A forked child keeps the parent's unusable group rather than join in the parent's place.
        if world is None or (world._owner.ended and _world_process == os.getpid()):
            world, _given_timeout = _join(seconds, bool(deterministic)), seconds
        elif _is_alone and (_framework_worlds() or find_job().size > 1):
            world = _replace(world, seconds or _given_timeout, bool(deterministic))
        else:
            world._owner.require_open()
            carriers.apply_settings(world._owner, seconds, deterministic)
            _world, _given_timeout = world, seconds or _given_timeout
            return world
        _world_process, _is_alone, _world = os.getpid(), world.size == 1, world
        return world


def default_group() -> Group:
    world = _world
    if world is None or world._owner.ended or (_is_alone and _has_world_appeared()):
        return init()
    return world


def _has_world_appeared() -> bool:
    """Asking takes as long as a small call, so calls that come back to back share one answer."""
    global _last_asked
    if time.monotonic() - _last_asked < _QUICKER_THAN_JOINING_SECONDS:
        return False
    if _framework_worlds():
        return True
    _last_asked = time.monotonic()
    return False


def _join(timeout: float | None, deterministic: bool) -> Group:
    job = find_job()
    signs = signs_of_other_ranks() if job.size == 1 else []
    outer = outer_settings() if signs else set()
    if names_several():  # that job is known to be around this one, and explains its own signs
        signs = [sign for sign in signs if sign not in outer]
    # Any other job around this one may be MPI's world.
    if job.size == 1 and outer.isdisjoint(signs) and (natives := _framework_worlds()):
        return adopt_native(_only_world(natives), timeout, deterministic)
    if signs:
        raise UnsupportedError(
            f"init: this process seems to be one of several ({', '.join(signs)}), but no variables "
            "give both its rank and their number. Install unicomm's `mpi` extra on the launcher's "
            "MPI, or set RANK and WORLD_SIZE. For a group of one, unset those variables."
        )
    return join_job(job, timeout or default_timeout("init"), deterministic)


def _replace(alone: Group, timeout: float | None, deterministic: bool) -> Group:
    """The group of one stays open, as layers that were built on it hold whole weights."""
    world = _join(timeout, deterministic or alone._owner.planner.deterministic)
    if not alone._owner.ended:
        log.warning(
            "the default group now has %d ranks; the one that uc.init() gave earlier has only one",
            world.size,
        )
    return world


def _framework_worlds() -> list[object]:
    natives: list[object] = registry().manager.hook.unicomm_world()
    return natives


def _only_world(natives: list[object]) -> object:
    places = [(found.rank, found.size) for found in map(describe, natives)]
    if len(set(places)) > 1:
        claims = " and ".join(
            f"rank {rank} of {size} in a {type(native).__module__}.{type(native).__name__}"
            for native, (rank, size) in zip(natives, places, strict=True)
        )
        raise UnsupportedError(f"init: this process is {claims}; pass one of them to uc.adopt")
    return natives[0]
