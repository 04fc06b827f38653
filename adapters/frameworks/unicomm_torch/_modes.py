"""Finds out whether one of torch's tools is watching a call, and hides work from them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from unicomm import UnsupportedError
from unicomm.plugin import Tensor

T = TypeVar("T")

_C, _Key = torch._C, torch._C.DispatchKey
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_WATCHING_KEYS = _Key.Python, _Key.PreDispatch, _Key.FuncTorchDynamicLayerFrontMode

#: Tracers pass these in the place of plain tensors.
STAND_IN_TYPES = FakeTensor, FunctionalTensor

#: `is_idle`, for the fast path.
IDLE_PROBES = (
    (_C._len_torch_dispatch_stack, 0),
    # Modes that come before autograd, as torch.export's does, are on a stack of their own.
    (partial(vars(_python_dispatch).get, "_is_in_torch_dispatch_mode"), False),
    (partial(vars(forward_ad).get, "_current_level"), -1),
    (_C._is_tracing, False),
    (_C._are_functorch_transforms_active, False),
)


def is_idle() -> bool:
    """Quick, as every call asks. False does not yet mean that a tool is watching this thread."""
    return not (
        _C._len_torch_dispatch_stack()
        or _python_dispatch._is_in_torch_dispatch_mode
        or forward_ad._current_level >= 0
        or _C._is_tracing()
        or _C._are_functorch_transforms_active()
    )


def is_plain_call(tensors: Sequence[Tensor]) -> bool:
    return PLAIN_TYPES.issuperset(map(type, tensors)) and is_idle()


def is_watched(tensors: Sequence[Tensor]) -> bool:
    """Whether an operator on these tensors would reach a mode, a transform or a stand-in."""
    keys = _C._dispatch_tls_local_include_set() - _C._dispatch_tls_local_exclude_set()
    return any(map(keys.has, _WATCHING_KEYS)) or has_stand_in(tensors)


def has_stand_in(tensors: Sequence[Tensor]) -> bool:
    return any(isinstance(tensor, STAND_IN_TYPES) for tensor in tensors)


def unwatched(call: Callable[[], T]) -> T:
    if is_idle():
        return call()
    with _C._DisableTorchDispatch(), _C._DisableFuncTorch(), contextlib.ExitStack() as restore:
        if _C._is_tracing():
            restore.callback(_C._set_tracing_state, _C._get_tracing_state())
            _C._set_tracing_state(None)
        return call()


def refuse_what_would_be_lost(tensors: Sequence[Tensor]) -> None:
    if _C._is_tracing():
        raise UnsupportedError("torch.jit.trace cannot record unicomm's ops: use torch.compile")
    if forward_ad._current_level >= 0 and unwatched(lambda: any(map(_has_tangent, tensors))):
        raise UnsupportedError(
            "a tensor has a forward-mode tangent, and unicomm's ops have only a backward pass"
        )


def _has_tangent(tensor: Tensor) -> bool:
    return torch.is_tensor(tensor) and forward_ad.unpack_dual(tensor).tangent is not None


def awaited(tensor: Tensor) -> Tensor:
    """The plain tensor behind a functional collective's result, once that has arrived."""
    if hasattr(tensor, "_as_operand"):  # a layer's divided parameter
        return tensor._as_operand()
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    is_pending = type(tensor) is getattr(collectives, "AsyncCollectiveTensor", None)
    return _Await.apply(tensor) if is_pending else tensor


class _Await(torch.autograd.Function):  # type: ignore[misc]
    """The wrapper has the autograd history, which its own `wait` would lose."""

    @staticmethod
    def forward(ctx: Any, pending: Tensor) -> Tensor:
        return pending.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
