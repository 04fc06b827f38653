"""An Ascend machine without the hardware: the real torch_npu on stand-ins for CANN's libraries."""

import ctypes
import functools


@functools.cache
def cann():
    """The stand-in's libraries, in a process that `build.variables` has set up."""
    library = ctypes.CDLL("libhccl.so")
    library.StandInTensorTypes.restype = ctypes.c_char_p
    size, pointer = ctypes.c_size_t, ctypes.c_void_p
    library.StandInGather.argtypes = ctypes.c_char_p, size, pointer, pointer, size
    library.StandInDelay.argtypes = (pointer,)
    library.StandInQueue.argtypes = pointer, pointer
    return library


def autoload():
    """`import torch` calls this, as it calls torch_npu."""
    from . import aten, fused_torch

    aten.install()
    fused_torch.install()
