"""Before torch 2.14, Python can only replace the whole ProcessGroup, for every device."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._eager import never_traced
from . import _patches
from ._calls import Calls


def device_types() -> list[str]:
    """With a vendor's, such as "npu", if its package has been imported."""
    vendors = torch._C._get_privateuse1_backend_name()
    return ["cpu", "cuda", *([vendors] if hasattr(torch, vendors) else [])]


@never_traced
class ProcessGroup(Calls, dist.ProcessGroup):  # type: ignore[misc]
    """It is also its own backend."""

    supports_splitting = False
    _registers_works = True

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        timeout: timedelta,
        *,
        global_ranks: Sequence[int] | None,
    ) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        self._store, self._name, self._description = store, "", ""
        _patches.patch_callers()
        self._join(store, rank, size, timeout, global_ranks)

    # torch keeps these in a C++ backend, which a Python group lacks.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[Any]:
        return [
            torch.device(kind) for kind in device_types() if getattr(torch, kind).is_available()
        ]

    def _get_backend(self, device: Any) -> ProcessGroup:
        return self
