from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from unicomm.plugin import NativeGroup

from ._gloo import adopted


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

    def all_gather(data: bytes) -> bytes:
        device = dist.distributed_c10d._get_object_coll_device(native)
        mine = torch.tensor(list(data), dtype=torch.uint8, device=device)
        everyone = [torch.empty_like(mine) for _ in range(native.size())]
        dist.all_gather(everyone, mine, group=native)
        return bytes(torch.cat(everyone).tolist())

    return NativeGroup(native, native.rank(), native.size(), all_gather, lambda: adopted(native))
