"""torch's grouped GEMM, where it reads the groups' ends on the device."""

from __future__ import annotations

import functools

import torch

from unicomm.plugin import Device, Spec, Tensor

#: Addresses and the lengths of rows must be multiples of this many bytes.
_ALIGNMENT = 16
_MOST_GROUPS = 1023


def takes(b: Spec) -> bool:
    groups, *lengths = b.shape
    is_aligned = all(n and not n * b.dtype.itemsize % _ALIGNMENT for n in lengths)
    fits = b.dtype.name == "bfloat16" and is_aligned and groups <= _MOST_GROUPS
    return fits and _has_kernel(b.device)


@functools.cache
def _has_kernel(device: Device) -> bool:
    """Elsewhere torch copies the ends to the host in every call, and loops over the groups."""
    if device.type != "cuda" or not torch.version.cuda or torch.__version__ < (2, 9):
        return False
    return torch.cuda.get_device_capability(device.ordinal)[0] in (9, 10)


def multiply(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    # A weight may lie at any offset in a wrapper's flat buffer. A clone keeps a transposition.
    a, b = (t.clone() if t.data_ptr() % _ALIGNMENT else t for t in (a, b))
    return torch._grouped_mm(a, b, offs=ends)
