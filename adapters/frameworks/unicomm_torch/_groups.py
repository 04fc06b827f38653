from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from unicomm.plugin import NativeGroup

from ._gloo import adopted
from ._modes import unwatched

_destroyed: weakref.WeakSet[Any] = weakref.WeakSet()


class Described:
    """Ranks that have no ProcessGroup yet, as unicomm's own backend for torch is making it."""

    def __init__(self, description: NativeGroup) -> None:
        self.description = description


def describe(native: Any) -> NativeGroup | None:
    if isinstance(native, Described):
        return native.description
    if isinstance(native, DeviceMesh):
        if native.ndim != 1:
            raise ValueError(
                f"adopt: the DeviceMesh has {native.ndim} dims; pass one, as mesh['tp']"
            )
        native = native.get_group()
    if not isinstance(native, dist.ProcessGroup):
        return None
    if native in _destroyed:
        raise ValueError("adopt: the ProcessGroup has been destroyed")

    def all_gather(data: bytes) -> bytes:
        device = dist.distributed_c10d._get_object_coll_device(native)
        mine = torch.tensor(list(data), dtype=torch.uint8, device=device)
        everyone = [torch.empty_like(mine) for _ in range(native.size())]
        dist.all_gather(everyone, mine, group=native)
        return bytes(torch.cat(everyone).tolist())

    communicator = communicator_of(native)
    return NativeGroup(
        native,
        native.rank(),
        native.size(),
        lambda data: unwatched(partial(all_gather, data)),
        partial(adopted, native),
        _timeout(native),
        partial(_on_destroy, native),
        dist.get_rank() if dist.is_initialized() else None,
        dist.get_process_group_ranks(native) if _is_fake(native) else None,
        communicator and communicator.on_cpu.group,
    )


def backends(group: Any) -> dict[str, Any]:
    """By device type, without the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL adds."""
    found = {device.type: group._get_backend(device) for device in group._device_types}
    return {kind: getattr(backend, "wrapped_pg", backend) for kind, backend in found.items()}


def communicator_of(group: Any) -> Any:
    """That of unicomm's own backend, or None."""
    own = (each for each in backends(group).values() if hasattr(each, "_communicator"))
    return next((backend._communicator for backend in own), None)


def _is_fake(group: Any) -> bool:
    kinds = {type(backend).__name__ for backend in backends(group).values()}
    return kinds == {"FakeProcessGroup"}


def _timeout(group: Any) -> float | None:
    """The longest of its backends', which differ only by torch's defaults."""
    # A backend keeps it in its options, and unicomm's ProcessGroup in itself.
    holders = [getattr(each, "options", each) for each in backends(group).values()]
    found = [getattr(holder, "_timeout", None) for holder in holders]
    return max((timeout.total_seconds() for timeout in found if timeout), default=None)


def _on_destroy(group: Any, callback: Callable[[], None]) -> None:
    reference = weakref.ref(group)

    def destroyed() -> None:
        if (survivor := reference()) is not None:  # the program may still hold it
            _destroyed.add(survivor)
        callback()

    if communicator := communicator_of(group):
        communicator.when_closed.append(destroyed)
    elif entry := dist.distributed_c10d._world.pg_map.get(group):
        # torch has no hook for this. But it alone holds the Python object of the group's store,
        # which it drops in `destroy_process_group`.
        _, store = entry
        weakref.finalize(store, destroyed).atexit = False
