"""torch's ordinary ops on the NPU, computed by its CPU kernels on aliases of the same memory.

Allocation, views, streams and the task queue stay torch_npu's own.
"""

import collections
import ctypes
import functools
import warnings

import torch
import torch_npu
from torch.utils._pytree import tree_leaves

from . import cann

_LEFT_TO_TORCH_NPU = {
    *("empty", "empty_strided", "empty_like", "resize_", "set_", "is_set_to", "record_stream"),
    *("is_pinned", "_pin_memory", "_to_copy", "_copy_from_and_resize"),
    "cosh_",  # see runtime.cpp
}
_CPU = torch.device("cpu")
_library = torch.library.Library("aten", "IMPL")
_captured = []

#: By name, the ops that have run on the device. Views and allocations are none.
launched = collections.Counter()
#: "host reads", and "integer sorts", which run on the slow AI CPU.
costly = collections.Counter()


def _stream():
    """Reading it empties the task queue."""
    return ctypes.c_void_p(torch_npu._C._npu_getCurrentRawStream(torch_npu._C._npu_getDevice()))


def wait():
    """Until the current stream has done all that the task queue holds for it."""
    cann().aclrtSynchronizeStream(_stream())


def queue(work):
    """Runs it now, in its place on the current stream, or else at each replay of a graph."""
    if not torch.npu.is_current_stream_capturing():
        wait()
        return work()
    _captured.append(ctypes.CFUNCTYPE(None)(torch.inference_mode()(work)))
    cann().StandInQueue(_stream(), ctypes.cast(_captured[-1], ctypes.c_void_p))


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


def _waits_for_device(op, args):
    if op is not torch.ops.aten.copy_.default:
        return op is torch.ops.aten._local_scalar_dense.default
    target, _, *non_blocking = args
    return target.is_cpu and not (any(non_blocking) and target.is_pinned())


def _launch(op, *args, **kwargs):
    waits = _waits_for_device(op, args)
    launched[op.__name__] += 1
    costly["host reads"] += waits
    costly["integer sorts"] += op.__name__.startswith("sort") and not args[0].is_floating_point()
    if not torch.npu.is_current_stream_capturing():
        wait()
        return _compute(op, args, kwargs, alias, _CPU)
    if waits or (op is torch.ops.aten.copy_.default and args[1].is_cpu and args[1].ndim):
        raise RuntimeError(f"{op} would hold up the host, which a capture forbids")
    return _capture(op, args, kwargs)


def _capture(op, args, kwargs):
    """As on a device, a graph holds addresses, and keeps no tensor alive."""

    def meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def on_host(value):
        if isinstance(value, torch.device):
            return _CPU
        return alias(value) if isinstance(value, torch.Tensor) and not value.is_cpu else value

    is_copy = op is torch.ops.aten.copy_.default
    results = args[0] if is_copy else _compute(op, args, kwargs, meta, torch.device("meta"))
    targets = [*map(on_host, tree_leaves(results))]
    args, kwargs = _map(on_host, args), {k: _map(on_host, v) for k, v in kwargs.items()}

    def work():
        for target, result in zip(targets, tree_leaves(op(*args, **kwargs)), strict=True):
            target.copy_(result)

    queue(work)
    return results


def _compute(op, args, kwargs, substitute, place):
    """Runs the op on substitutes for its tensors, which are in that place."""
    originals, devices = {}, []

    def to_host(value):
        if isinstance(value, torch.device) and value.type == "npu":
            devices.append(value)
            return place
        if not (isinstance(value, torch.Tensor) and value.device.type == "npu"):
            return value
        host = substitute(value)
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
        if not host.is_meta:
            alias(tensor).copy_(host)
        return tensor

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
                    _library.impl(full, functools.partial(_launch, op), "PrivateUse1")
