"""The group that an argument stands for."""

from __future__ import annotations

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
    """The group for a torch ProcessGroup or 1-D DeviceMesh, a Paddle Group or an mpi4py Comm.

    The first call for a native group is collective. The group has the native one's timeout unless
    one is given, and closes when that is destroyed. Otherwise the settings are those of `init`.
    """
    seconds = given_timeout("adopt", timeout)
    if not isinstance(native, Group | tuple):
        return adopt_native(native, seconds, bool(deterministic))
    group = resolve(native)
    group._owner.apply_settings(seconds, deterministic)
    return group
