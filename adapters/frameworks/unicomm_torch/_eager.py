"""Keeps torch.compile out of code, without the seconds that importing its tracer takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def leave_eager(function: Callable[..., Any]) -> None:
    """After a graph break, dynamo would compile the function's frame and all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def never_traced(kind: _Class) -> _Class:
    """Dynamo treats the class's methods as it does those of a C++ class: it breaks the graph."""
    for method in filter(inspect.isfunction, vars(kind).values()):
        method._torchdynamo_disable = True  # type: ignore[attr-defined]
        leave_eager(method)
    return kind
