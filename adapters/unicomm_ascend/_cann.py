"""The C API of CANN, which has no Python binding: HCCL and a few calls of the runtime."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from unicomm.plugin import reraise_interrupt

ROOT_INFO_BYTES = 4108
NAME_BYTES = 128
#: HcclDataType, for the types that every generation reduces.
REDUCIBLE = {
    "int8": 0,
    "int16": 1,
    "int32": 2,
    "float16": 3,
    "float32": 4,
    "int64": 5,
    "bfloat16": 11,
}
BYTE = 7
REDUCE_OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3}
SEND_RECV = 0, 1
DEVICE_TO_DEVICE = 3
EVENT_SYNC = 1

# "Ascend910B" without a digit is a first-generation part.
_GENERATIONS = {
    r"Ascend910B\d": "A2",
    "Ascend910_93": "A3",
    "Ascend950DT": "950DT",
    "Ascend950": "950",
}


class Item(ctypes.Structure):
    """HcclSendRecvItem."""

    _fields_ = (
        ("kind", c_int),
        ("buffer", c_void_p),
        ("count", c_uint64),
        ("dtype", c_int),
        ("peer", c_uint32),
    )


_HANDLE, _INT = POINTER(c_void_p), POINTER(c_int)
_QUEUED = (c_void_p, c_void_p)  # the communicator and the stream
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "HcclGetRootInfo": (c_void_p,),
    "HcclCommInitRootInfo": (c_uint32, c_void_p, c_uint32, _HANDLE),
    "HcclGetCommName": (c_void_p, c_void_p),
    "HcclGetCommAsyncError": (c_void_p, _INT),
    "HcclGetErrorString": (c_int,),
    "HcclCommDestroy": (c_void_p,),
    "HcclAllReduce": (c_void_p, c_void_p, c_uint64, c_int, c_int, *_QUEUED),
    "HcclReduceScatter": (c_void_p, c_void_p, c_uint64, c_int, c_int, *_QUEUED),
    "HcclAllGather": (c_void_p, c_void_p, c_uint64, c_int, *_QUEUED),
    "HcclBroadcast": (c_void_p, c_uint64, c_int, c_uint32, *_QUEUED),
    "HcclSend": (c_void_p, c_uint64, c_int, c_uint32, *_QUEUED),
    "HcclRecv": (c_void_p, c_uint64, c_int, c_uint32, *_QUEUED),
    "HcclBatchSendRecv": (POINTER(Item), c_uint32, *_QUEUED),
    "aclrtSetDevice": (c_int,),
    "aclrtGetCurrentContext": (_HANDLE,),
    "aclrtSetCurrentContext": (c_void_p,),
    "aclrtMemcpyAsync": (c_void_p, c_size_t, c_void_p, c_size_t, c_int, c_void_p),
    "aclrtCreateEventExWithFlag": (_HANDLE, c_uint32),
    "aclrtDestroyEvent": (c_void_p,),
    "aclrtRecordEvent": (c_void_p, c_void_p),
    "aclrtStreamWaitEvent": (c_void_p, c_void_p),
    "aclrtQueryEventStatus": (c_void_p, _INT),
    "aclrtStreamQuery": (c_void_p, _INT),
    "aclrtSynchronizeStream": (c_void_p,),
}


class CannError(Exception):
    pass


def call(name: str, *arguments: Any) -> None:
    if code := _function(name)(*arguments):
        raise CannError(f"{name} returned {describe(code) if name.startswith('Hccl') else code}")


def handle(name: str, *arguments: Any) -> int:
    """The result of a call that returns it through its first argument."""
    result = c_void_p()
    call(name, ctypes.byref(result), *arguments)
    return result.value or 0


def describe(code: int) -> str:
    text = _function("HcclGetErrorString", c_char_p)(code) or b"unknown"
    return f"{code} ({text.decode(errors='replace')})"


def chip() -> str:
    return str((_function("aclrtGetSocName", c_char_p)() or b"unknown").decode())


def generation() -> str | None:
    """This rank's. A group connects only if all its ranks have the same."""
    with contextlib.suppress(CannError):
        name = chip()
        return next((found for start, found in _GENERATIONS.items() if re.match(start, name)), None)
    return None


def problem() -> str | None:
    try:
        for name in _ARGUMENTS:
            _function(name)
    except CannError as error:
        return str(error)
    return None


@contextlib.contextmanager
def current(context: int) -> Iterator[None]:
    """Each thread has its own current context, and may have none."""
    try:
        before = handle("aclrtGetCurrentContext")
    except CannError:
        before = 0
    if before != context:
        call("aclrtSetCurrentContext", context)
    try:
        yield
    finally:
        if before not in (0, context):
            call("aclrtSetCurrentContext", before)


@functools.cache
def _function(name: str, result: Any = c_int) -> Any:
    # Newer releases have moved part of HCCL into a second library.
    files = ("libhccl.so", "libhcomm.so") if name.startswith("Hccl") else ("libascendcl.so",)
    problems = []
    for file in files:
        try:
            function = ctypes.CDLL(file)[name]
        except (OSError, AttributeError) as error:
            reraise_interrupt(error)
            problems.append(error)
        else:
            function.restype, function.argtypes = result, _ARGUMENTS.get(name, ())
            return function
    raise CannError(f"{problems[0]}; install CANN and source its set_env.sh")
