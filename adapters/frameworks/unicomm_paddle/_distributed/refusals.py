"""Errors for the calls that cannot run on unicomm, where Paddle would crash or be obscure."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

import unicomm as uc

from .. import _private
from .._to_static import NO_STATIC_GRAPHS


def add() -> None:
    for name in _private.static_collectives:
        name.replace(_refuse_static_collective)
    for op, (name, size_at) in _private.device_only_ops.items():
        name.replace(_refusing_cpu(op, name, size_at))


def _refuse_static_collective(*args: Any, **kwargs: Any) -> None:
    raise uc.UnsupportedError(NO_STATIC_GRAPHS)


def _refusing_cpu(op: str, original: Callable[..., Any], size_at: int) -> Callable[..., Any]:
    def guarded(x: Any, *args: Any) -> Any:
        if isinstance(x, paddle.Tensor) and x.place.is_cpu_place() and args[size_at - 1] > 1:
            raise uc.UnsupportedError(
                f"{op} communicates inside Paddle's C++, which it cannot do with CPU tensors"
            )
        return original(x, *args)

    return guarded
