"""Finds the framework of a tensor, and the kernels for its device."""

from __future__ import annotations

import functools
import sys
import threading

from .._contracts.errors import UnsupportedError
from .._contracts.framework import Framework
from .._contracts.kernels import Kernels
from .._contracts.spec import Device, Tensor
from .._system.interrupts import reraise_interrupt
from .._system.settings import env_choice
from .fallback_kernels import FrameworkKernels
from .plugins import registry
from .views import missing_views

#: Filled as tensors are met.
FRAMEWORK_BY_TYPE: dict[type, Framework] = {}

_lock = threading.RLock()
_loaded: dict[str, Framework] = {}


def load_framework(module: str) -> Framework:
    """Frameworks are compared by identity, so all get the same: a thread, or a signal handler."""
    loader = registry().frameworks[module]
    with _lock:
        if module not in _loaded:
            _loaded.setdefault(module, loader.load())
    return _loaded[module]


def framework_of(tensor: Tensor) -> Framework | None:
    """The tensor's `Framework`, or None if it is no tensor of a known one."""
    kind = type(tensor)
    if kind not in FRAMEWORK_BY_TYPE:
        for module in registry().frameworks:
            if sys.modules.get(module) and issubclass(kind, load_framework(module).tensor_type):
                return _admitted(module, tensor)
    return FRAMEWORK_BY_TYPE.get(kind)


def _admitted(module: str, tensor: Tensor) -> Framework:
    """The probe waits for a first tensor, so it starts no device and stops no other framework."""
    framework = load_framework(module)
    # Our own adapters are tested instead, as a probe would show in their users' traces and modes.
    if module not in registry().own_frameworks:
        try:
            device = framework.spec(tensor).device
        except TypeError as error:  # the caller meets it again, and names the argument
            reraise_interrupt(error)
            return framework
        if reason := missing_views(framework, device):
            raise UnsupportedError(reason)
    FRAMEWORK_BY_TYPE[type(tensor)] = framework
    return framework


@functools.cache
def kernels_for(framework: Framework, device: Device) -> Kernels:
    choice = env_choice("UNICOMM_KERNELS", ["framework"])
    loader = registry().kernels.get(device.type)
    # Made only if needed, as a framework need not have the operations.
    in_framework_ops = functools.cache(lambda: FrameworkKernels(framework, device))
    if choice or loader is None:
        return in_framework_ops()
    kernels = loader.load(framework, device)
    kernels._in_framework_ops = in_framework_ops
    return kernels
