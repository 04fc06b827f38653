"""The kernels that have been compiled and loaded, for each GPU."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from cuda.bindings import driver as cu

from _unicomm_shared.gpu.driver import Gpu, checked

from ._compile import compile_module

_lock = threading.RLock()  # a signal handler may make a call while its thread compiles
_modules: dict[object, dict[str, Any]] = {}


def kernel(device: Gpu, module: str, macros: Mapping[str, object], name: str) -> Any:
    key = device, module, *macros.items()
    if key not in _modules:
        with _lock, device:
            if key not in _modules:
                cubin = compile_module(module, macros, f"sm_{device.capability}")
                _modules.setdefault(key, _load(cubin))
    return _modules[key][name]


def _load(cubin: bytes) -> dict[str, Any]:
    """All of a module's kernels at once: loading one later could wait for a spinning kernel."""
    module = checked(cu.cuModuleLoadData(cubin))
    count = checked(cu.cuModuleGetFunctionCount(module))
    functions = checked(cu.cuModuleEnumerateFunctions(count, module))
    for function in functions:
        checked(cu.cuFuncLoad(function))
    return {checked(cu.cuFuncGetName(function)).decode(): function for function in functions}
