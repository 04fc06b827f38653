"""torch's ordinary ops on the NPU, computed by its CPU kernels on aliases of the same memory.

Allocation, views, streams and the task queue stay torch_npu's own.
"""

import ctypes
import functools
import warnings

import torch
import torch_npu

from . import cann

_LEFT_TO_TORCH_NPU = {
    *("empty", "empty_strided", "empty_like", "resize_", "set_", "is_set_to", "record_stream"),
    *("is_pinned", "_pin_memory", "_to_copy", "_copy_from_and_resize"),
    "cosh_",  # see runtime.cpp
}
_CPU = torch.device("cpu")
_library = torch.library.Library("aten", "IMPL")


def wait():
    """Until the current stream has done all that the task queue holds for it."""
    stream = torch_npu._C._npu_getCurrentRawStream(torch_npu._C._npu_getDevice())
    cann().aclrtSynchronizeStream(ctypes.c_void_p(stream))


def alias(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), _CPU, storage.nbytes()
    )
    host = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def _map(function, value):
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_map(function, v) for v in value)
    return function(value)


def _compute(op, *args, **kwargs):
    originals, devices = {}, []

    def to_host(value):
        if isinstance(value, torch.device) and value.type == "npu":
            devices.append(value)
            return _CPU
        if not (isinstance(value, torch.Tensor) and value.device.type == "npu"):
            return value
        host = alias(value)
        devices.append(value.device)
        originals[id(host)] = value
        return host

    def to_device(host):
        if not isinstance(host, torch.Tensor):
            return host
        tensor = originals.get(id(host))
        if tensor is not None and tensor.shape == host.shape:
            return tensor
        if tensor is None:
            tensor = torch.empty(host.shape, dtype=host.dtype, device=devices[0])
        else:
            tensor.resize_(host.shape)
        alias(tensor).copy_(host)
        return tensor

    wait()
    result = op(*_map(to_host, args), **{k: _map(to_host, v) for k, v in kwargs.items()})
    return args[0] if op is torch.ops.aten.copy_.default else _map(to_device, result)


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing kernels
        # torch_npu gives this composite a backward op that the CPU does not have.
        _library.impl("matmul", torch.ops.aten.matmul.default.decompose, "AutogradPrivateUse1")
        for qualified in torch._C._dispatch_get_all_op_names():
            space, _, full = qualified.partition("::")
            name, _, overload = full.partition(".")
            if space != "aten" or name in _LEFT_TO_TORCH_NPU:
                continue
            # Any other op is a composite, or takes torch_npu's detour over the host and warns.
            if has_kernel(qualified, "PrivateUse1") and hasattr(torch.ops.aten, name):
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                if not op.is_view and torch.Tag.inplace_view not in op.tags:
                    _library.impl(full, functools.partial(_compute, op), "PrivateUse1")
