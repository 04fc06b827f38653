"""Where torch does not reach a backend that is written in Python, its functions are wrapped.

Each wrapper leaves other backends to the original. They go in with the first unicomm group.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._eager import leave_eager
from .._groups import backends
from ._calls import Calls
from ._work import held_by

#: The rank of what `Backend.split` returns to a rank that is in no part.
NO_RANK = -1

_WORK_METHODS = (
    "is_completed",
    "is_success",
    "exception",
    "result",
    "source_rank",
    "_source_rank",
    "synchronize",
)


@functools.cache
def patch_callers() -> None:
    _wrap(dist.distributed_c10d, "_check_p2p_op_list", _announce_batch)
    _wrap(torch.nn.parallel.DistributedDataParallel, "_register_builtin_comm_hook", _builtin_hook)


@functools.cache
def patch_groups() -> None:
    for name in _WORK_METHODS:
        _wrap(dist.Work, name, functools.partial(_work_method, name))
    _wrap(dist.ProcessGroup, "name", _name)
    _wrap(dist.ProcessGroup, "gather_single", _gather_single)
    _wrap(dist.ProcessGroup, "split_group", _split_group)
    _wrap(dist.distributed_c10d, "_get_split_source", _split_source)


def _wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """The replacement gets the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **named: Any) -> Any:
        return replacement(original, *args, **named)

    leave_eager(wrapper)
    setattr(owner, name, wrapper)


def _uses_unicomm(group: Any) -> bool:
    return any(isinstance(backend, Calls) for backend in backends(group).values())


def _announce_batch(original: Any, ops: Any) -> None:
    """`batch_isend_irecv` starts with this check. Dynamo would not know it if it were wrapped."""
    original(ops)
    if ops and not (first := ops[0].tensor).is_cpu:
        group = ops[0].group or dist.group.WORLD
        backend = group if isinstance(group, Calls) else backends(group).get(first.device.type)
        if isinstance(backend, Calls):
            backend.announce_batch([op.tensor for op in ops])


def _builtin_hook(original: Any, model: Any, comm_hook_type: Any) -> None:
    """The C++ hook asserts a type of future that Python cannot make. Its Python twin does not."""
    group = model.process_group
    if comm_hook_type != dist.BuiltinCommHookType.FP16_COMPRESS or not _uses_unicomm(group):
        original(model, comm_hook_type)
        return
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model.register_comm_hook(group, fp16_compress_hook)
    model.logger._set_comm_hook_name(str(comm_hook_type))


def _work_method(name: str, original: Any, work: Any) -> Any:
    """torch hands out a holder of our handle, which passes on only `wait` and `get_future`."""
    ours = held_by(work)
    return original(work) if ours is None else getattr(ours, name)()


def _name(original: Any, group: Any) -> Any:
    """torch calls every backend but its own "custom"."""
    name = original(group)
    return "unicomm" if name == "custom" and _uses_unicomm(group) else name


def _gather_single(
    original: Any, group: Any, output: Any, input: Any, *rest: Any, **named: Any
) -> Any:
    """torch does not pass this call on."""
    if isinstance(backend := backends(group).get(input.device.type), Calls):
        return backend.gather_single(output, input, *rest, **named)
    return original(group, output, input, *rest, **named)


def _split_group(original: Any, group: Any, *args: Any, **named: Any) -> Any:
    part = original(group, *args, **named)
    return None if part is None or part.rank() == NO_RANK else part


def _split_source(original: Any, group: Any) -> Any:
    """`new_group` offers it to the new backend, and NCCL refuses one that is not its own."""
    source = original(group)
    return None if isinstance(source, Calls) else source
