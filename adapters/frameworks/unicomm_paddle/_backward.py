"""What data parallelism needs of Paddle's backward passes: their end, and their gradients."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from unicomm.plugin import Tensor

from . import _private


class Ending(NamedTuple):
    #: Endings are collective, so all ranks run them in this order.
    order: float
    finish: Callable[[], None]
    #: Runs last, also if the pass has failed.
    reset: Callable[[], None] = lambda: None


class _Pass(threading.local):
    #: Those of this thread's backward pass, if it is in one.
    endings: set[Ending] | None = None


_pass = _Pass()


def follow_passes() -> None:
    """Paddle's own hook for the end of a pass also fires after those that `recompute` nests."""
    if not _private.run_backward.problem():
        _private.run_backward.replace(_run_backward)


def end_with(ending: Ending) -> bool:
    """False if no pass is being followed, as in `paddle.grad`."""
    if _pass.endings is not None:
        _pass.endings.add(ending)
    return _pass.endings is not None


def _run_backward(*args: Any, **kwargs: Any) -> Any:
    if _pass.endings is not None:
        return _private.run_backward(*args, **kwargs)
    endings = _pass.endings = set()
    try:
        result = _private.run_backward(*args, **kwargs)
        for ending in sorted(endings, key=lambda ending: ending.order):
            ending.finish()
        return result
    finally:
        _pass.endings = None
        for ending in endings:
            ending.reset()


def gradient(parameter: Tensor) -> Tensor | None:
    """Fleet's mixed precision moves each gradient to `main_grad` as it comes."""
    if hasattr(parameter, "main_grad"):
        return parameter.main_grad
    return _private.gradient(parameter)


def new_gradient(parameter: Tensor) -> Tensor:
    """Zeros, in the place and the dtype that it has on the ranks that used the parameter."""
    if hasattr(parameter, "main_grad"):
        parameter.main_grad = paddle.zeros(parameter.shape, "float32", device=parameter.place)
        return parameter.main_grad
    zeros = paddle.zeros(parameter.shape, parameter.dtype, device=parameter.place)
    _private.set_gradient(parameter, zeros)
    if any(parameter is each for each in _private.amp_state().model_parameters):
        _private.widen_gradients([parameter])
    return _private.gradient(parameter)
