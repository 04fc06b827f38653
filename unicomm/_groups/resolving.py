"""The group that an argument stands for."""

from __future__ import annotations

from . import carriers
from .adopting import adopt_native, adopted
from .group import Group
from .timeouts import given_timeout
from .world import default_group


def resolve(group: object) -> Group:
    """The group that an op's `group=` stands for."""
    if group is None:
        return default_group()
    if isinstance(group, Group):
        return group
    if isinstance(group, tuple):
        return default_group().subgroup(group)
    return adopted(group) or adopt_native(group, None, False)


def adopt(native: object, *, timeout: float | None = None, deterministic: bool = False) -> Group:
    """Returns the group that has the ranks of another library's group.

    All those ranks must make the first call. Later calls return the same group. An op adopts
    whatever it gets as `group=`, so this is needed only for the settings and the methods.

    Args:
        native: A torch `ProcessGroup` or 1-D `DeviceMesh`, a Paddle `Group` or an mpi4py `Comm`.
            It may also be a `Group` or a tuple of ranks, to change that group's settings.
        timeout: As in `init`. By default torch's for the group, or `PADDLE_PG_TIMEOUT` (30 minutes
            if unset), or for MPI `UNICOMM_TIMEOUT`.
        deterministic: As in `init`.

    Returns:
        A group that closes when the native one is destroyed, and does not keep that alive. Groups
            that were split from it stay open.

    Raises:
        TypeError: No plugin knows `native` as a group.

    Examples:
        >>> uc.adopt((1, 0), timeout=60)  # or torch.distributed.group.WORLD
        <unicomm.Group rank 1 of 2>
    """
    seconds = given_timeout("adopt", timeout)
    if not isinstance(native, Group | tuple):
        return adopt_native(native, seconds, bool(deterministic))
    group = resolve(native)
    carriers.apply_settings(group._owner, seconds, deterministic)
    return group
