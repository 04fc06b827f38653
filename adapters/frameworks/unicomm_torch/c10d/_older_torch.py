"""Calls that torch before 2.14 keeps from a group that is written in Python."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist

import unicomm as uc

from . import _patches
from ._process_group import ProcessGroup, device_types

_GATHER = "all_gather_into_tensor_out"
_library = torch.library.Library("_c10d_functional", "IMPL")


@functools.cache
def patch() -> None:
    for module in (dist, dist.distributed_c10d):
        for name in ("monitored_barrier", "split_group"):
            _patches._wrap(module, name, _refuse)
    for device in device_types():
        _library.impl(_GATHER, _gather_into, torch._C._dispatch_key_for_device(device))


def _refuse(original: Any, *args: Any, **named: Any) -> Any:
    """Both functions take the group first."""
    first = next(iter(inspect.signature(original).parameters))
    group = args[0] if args else named.get(first)
    if isinstance(group or dist.group.WORLD, ProcessGroup):
        raise uc.UnsupportedError(
            f"{original.__name__} needs torch 2.14 with unicomm, and this is {torch.__version__}"
        )
    return original(*args, **named)


def _gather_into(input: Any, group_size: int, group_name: Any, *, out: Any) -> Any:
    """Compiled FSDP calls it, and torch's own looks for a backend in C++."""
    resolve = dist.distributed_c10d._resolve_process_group
    group = resolve(group_name) if isinstance(group_name, str) else group_name
    if not isinstance(group, ProcessGroup):
        theirs = getattr(torch.ops._c10d_functional, _GATHER).default
        key = torch._C.DispatchKey.CompositeExplicitAutograd
        return theirs._op_dk(key, input, group_size, group_name, out=out)
    work = group._allgather_base(out, input.contiguous(), dist.distributed_c10d.AllgatherOptions())
    torch._C._distributed_c10d._register_work(out, work)
    return out
