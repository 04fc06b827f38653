"""The kernels that have been compiled and loaded, for each GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

from cuda.bindings import driver as cu

from _unicomm_shared.gpu.driver import Gpu, checked

from ._compile import compile_module

_STATIC_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
_MOST_DYNAMIC_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

_lock = threading.RLock()  # a signal handler may make a call while its thread compiles
_modules: dict[object, dict[str, Any]] = {}


def kernel(
    device: Gpu,
    module: str,
    macros: Mapping[str, object],
    name: str,
    before_loading: Callable[[], None] = lambda: None,
) -> Any:
    key = device, module, *macros.items()
    if key not in _modules:
        before_loading()
        with _lock, device:
            if key not in _modules:
                cubin = compile_module(module, macros, f"sm_{device.capability}")
                _modules.setdefault(key, _load(device, cubin))
    return _modules[key][name]


def block_bytes(device: Gpu) -> int:
    """The most shared memory that a block can ask for."""
    most = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    return int(checked(cu.cuDeviceGetAttribute(most, device.handle)))


def _load(device: Gpu, cubin: bytes) -> dict[str, Any]:
    """All of a module's kernels at once: loading one later could wait for a spinning kernel."""
    module = checked(cu.cuModuleLoadData(cubin))
    count = checked(cu.cuModuleGetFunctionCount(module))
    functions = checked(cu.cuModuleEnumerateFunctions(count, module))
    for function in functions:
        checked(cu.cuFuncLoad(function))
        room = block_bytes(device) - checked(cu.cuFuncGetAttribute(_STATIC_BYTES, function))
        checked(cu.cuFuncSetAttribute(function, _MOST_DYNAMIC_BYTES, room))
    return {checked(cu.cuFuncGetName(function)).decode(): function for function in functions}
