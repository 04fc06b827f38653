"""Importing this registers the torch.distributed backend "unicomm"."""

from typing import Any as _Any

import torch.distributed as _dist

from . import _backend, _older_torch, _process_group
from ._backend import Backend

__all__ = ["Backend"]
Backend.__module__ = __name__  # what pickles name


def _create(common: _Any, options: object) -> _Any:
    kind = Backend if _backend.IS_SUPPORTED else _process_group.ProcessGroup
    if not _backend.IS_SUPPORTED:
        _older_torch.patch()
    place = common.store, common.group_rank, common.group_size, common.timeout
    return kind(*place, global_ranks=common.global_ranks_in_group or None)


def _register() -> None:
    """Also the target of the entry point, which torch calls from 2.14 on."""
    devices = _process_group.device_types()
    _dist.Backend.register_backend("unicomm", _create, extended_api=True, devices=devices)


_register()
