from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from unicomm.plugin import NativeGroup

from ._gloo import launched
from ._private import groups_by_id


@dataclass
class Described:
    """For `uc.adopt`, ranks that have no Paddle group yet."""

    description: NativeGroup


def describe(native: Any) -> NativeGroup | None:
    if isinstance(native, Described):
        return native.description
    if not isinstance(native, Group):
        return None
    ranks = list(native.ranks)  # `native.rank` is -1 in a group of one
    if dist.get_rank() not in ranks:
        raise ValueError(f"adopt: rank {dist.get_rank()} is not in the Paddle group of {ranks}")

    def all_gather(data: bytes) -> bytes:
        everyone: list[Any] = []
        dist.all_gather(everyone, paddle.to_tensor(list(data), dtype="uint8"), group=native)
        return b"".join(bytes(part.tolist()) for part in everyone)

    rank = ranks.index(dist.get_rank())
    timeout = dist.ParallelEnv().pg_timeout / 1000  # Paddle gives all its groups this one
    network, on_destroy = partial(launched, rank), partial(_on_destroy, native)
    return NativeGroup(
        *(native, rank, len(ranks), all_gather, network, timeout, on_destroy, dist.get_rank()),
        carrier=carrier_of(native),
    )


def carrier_of(group: Any) -> Any:
    """The unicomm group that makes its calls, if it is on unicomm."""
    communicator = getattr(group.process_group, "_communicator", None)
    return communicator and communicator.on_cpu.group


def _on_destroy(group: Any, callback: Callable[[], None]) -> None:
    if group in groups_by_id.current.values():
        when_destroyed(group.id, callback)


def when_destroyed(group_id: int, callback: Callable[[], None]) -> None:
    if not isinstance(groups_by_id.current, _WatchedGroups):
        groups_by_id.replace(_WatchedGroups(groups_by_id.current))
    groups_by_id.current.callbacks.setdefault(group_id, []).append(callback)


class _WatchedGroups(dict[int, Any]):
    """Paddle's table of groups by id. All that `destroy_process_group` does is to remove them."""

    def __init__(self, groups: dict[int, Any]) -> None:
        super().__init__(groups)
        self.callbacks: dict[int, list[Callable[[], None]]] = {}

    def __delitem__(self, group_id: int) -> None:
        super().__delitem__(group_id)
        for callback in self.callbacks.pop(group_id, ()):
            callback()

    def clear(self) -> None:
        for group_id in reversed(list(self)):
            del self[group_id]
