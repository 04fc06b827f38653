"""What Paddle's NPU plugin would do slowly: on the host, or one element at a time.

The stand-in computes nearly every op with the CPU's kernel, and Paddle logs each time that it does.
Those for which the vendor's plugin has no kernel either would go through the host on a real NPU.
"""

import collections
import contextlib
import ctypes
import os
import re
import tempfile

import paddle

from .build import LOGGING_FILE

_USUAL = {"int32", "int64", "float16", "float32"}
_INTEGERS = {"bool", "uint8", "int8", "int16", "int32", "int64"}
#: The dtypes that the vendor's source registers. Any other kernel is taken to have the usual ones.
_DTYPES = {
    "argsort": {"int64", "float16", "float32"},
    "bitwise_and": _INTEGERS,
    "cast": {*_INTEGERS, "float16", "bfloat16", "float32", "float64"},
    "concat": {*_USUAL, "bool", "bfloat16", "float64"},
    "expand": {*_USUAL, "bool"},
    "full": {*_USUAL, "bool", "bfloat16", "float64"},
    "gather": {*_USUAL, "bool", "float64"},
    "scatter_nd_add": {"int32", "float16", "float32"},
    "where": {*_USUAL, "bfloat16", "float64"},
}
_FALLBACK = re.compile(r"missing \S+ kernel: (\w+), expected_kernel_key:\(npu, .*, (\w+)\)")


@contextlib.contextmanager
def slow_work():
    """Gives a Counter, which afterwards holds what the block would do slowly."""
    plugin = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], "libnpu.so"))
    found, singly, stderr = collections.Counter(), plugin.StandInSingleCopies(), os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        paddle.base.core.set_vlog_level({LOGGING_FILE: 3})
        try:
            yield found
        finally:
            paddle.base.core.set_vlog_level({LOGGING_FILE: 0})
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        kernels = _FALLBACK.findall(log.read())
    assert kernels, "Paddle has logged nothing"
    found.update(f"{op} of {kind}" for op, kind in kernels if kind not in _DTYPES.get(op, _USUAL))
    found += collections.Counter({"single copies": plugin.StandInSingleCopies() - singly})
