"""The arguments that torch passes to a process group's methods."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch

import unicomm as uc
from unicomm.plugin import Tensor

from ._joining import seconds

NO_TIME = timedelta()
_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
_STRIDED = torch.strided

_count_modes = torch._C._len_torch_dispatch_stack


def plain(tensors: Any) -> list[Tensor]:
    """A flat list of aliases. Writing to them leaves autograd alone, as Gloo and NCCL do."""
    if isinstance(tensors, (list, tuple)):
        if len(tensors) == 1:
            return plain(tensors[0])
        return [tensor for item in tensors for tensor in plain(item)]
    if not isinstance(tensors, torch.Tensor):
        raise TypeError(f"expected tensors, not {type(tensors).__name__}")
    if _count_modes() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
        raise uc.UnsupportedError(
            "before torch 2.14, a tracer cannot see the calls of a process group that is written "
            "in Python; use functional collectives"
        )
    if type(tensors) is not torch.Tensor and hasattr(tensors, "trigger_wait"):
        tensors = tensors.trigger_wait()  # the result of a functional collective
    return [tensors if tensors.is_sparse else tensors.data]


def dense_alias(x: Any) -> Tensor | None:
    """As `plain`, for one ordinary dense tensor, or a list of one. None for anything else."""
    if type(x) is list and len(x) == 1:
        x = x[0]
    if type(x) in _PLAIN_TYPES and x.layout is _STRIDED and not _count_modes():
        return x.data if x.is_contiguous() else None
    return None


def message(op: str, tensors: Any) -> Tensor:
    found = plain(tensors)
    if len(found) != 1 or found[0].layout != torch.strided or found[0].is_meta:
        raise ValueError(f"{op}: expected one dense tensor with data")
    return found[0]


def options_from(kind: Any, values: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """The short forms of a method take a root, an op or a timeout instead."""
    if values and type(values[0]) is kind:
        return values[0]
    options = kind()
    for value in (*values, *named.values()):
        if isinstance(value, kind):
            options = value
        elif isinstance(value, timedelta):
            options.timeout = value
        elif isinstance(value, int):
            options.rootRank = value
        elif value is not None:
            options.reduceOp = value
    return options


def limit(timeout: timedelta | None) -> float | None:
    """In seconds. torch passes 0 or less for none."""
    return seconds(timeout) if timeout and timeout > NO_TIME else None
