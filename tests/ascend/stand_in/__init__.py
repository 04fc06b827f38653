"""An Ascend machine without the hardware: the real torch_npu on stand-ins for CANN's libraries.

HCCL     Libraries that move data between processes on asynchronous streams, make links at first
         calls, capture graphs, and refuse what the manual rules out.
torch    The allocator, streams, task queue, graphs, distributed functions and the C++ wrappers of
         the fused ops are torch_npu's. Ordinary ops run on CPU kernels, and the vendor's in NumPy.
Paddle   A device plugin on the same runtime, with Paddle's CPU kernels. It counts single-element
         copies, and the dtypes that the vendor's source of 2024 lacks. The two fused ops and
         16-bit arithmetic are Python fakes.
"""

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
