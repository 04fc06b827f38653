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
HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
EVENT_SYNC = 1
_VERSION_BYTES = 128
_RELAXED_CAPTURE = 2
_NOT_SET = 0xFFFFFFFF

# "Ascend910B" without a digit is a first-generation part.
_GENERATIONS = {
    r"Ascend910B\d": "A2",
    "Ascend910_93": "A3",
    "Ascend950DT": "950DT",
    "Ascend950": "950",
}


class Config(ctypes.Structure):
    """HcclCommConfig, at version 10. An older HCCL reads the part that it knows."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint32),
        ("version", c_uint32),
        ("reserved", c_uint64),
        ("buffer_megabytes", c_uint32),
        ("deterministic", c_uint32),
        ("names", ctypes.c_char * 256),
        ("expansion_mode", c_uint32),
        ("traffic_class", c_uint32),
        ("service_level", c_uint32),
        ("world_rank", c_uint32),
        ("job", c_uint64),
        ("graph_zero_copy", ctypes.c_uint8),
        ("timeout", c_uint32),
        ("texts", ctypes.c_char * 1906),
        ("quality_of_service", c_uint32),
        ("window_gigabytes", c_uint64),
    )

    def __init__(self, buffer_megabytes: int) -> None:
        """The vendor's initialiser is inline, so no library has it."""
        super().__init__(ctypes.sizeof(self), 0xF0F0F0F0, 10, 0, buffer_megabytes)
        self.deterministic = self.traffic_class = self.service_level = _NOT_SET
        self.timeout = self.quality_of_service = _NOT_SET
        self.window_gigabytes = 16


_HANDLE, _INT = POINTER(c_void_p), POINTER(c_int)
_QUEUED = (c_void_p, c_void_p)  # the communicator and the stream
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "HcclGetRootInfo": (c_void_p,),
    "HcclCommInitRootInfo": (c_uint32, c_void_p, c_uint32, _HANDLE),
    "HcclCommInitRootInfoConfig": (c_uint32, c_void_p, c_uint32, POINTER(Config), _HANDLE),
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
    "HcclAlltoAllV": (*2 * (c_void_p, c_void_p, c_void_p, c_int), *_QUEUED),
    "aclrtSetDevice": (c_int,),
    "aclrtGetCurrentContext": (_HANDLE,),
    "aclrtSetCurrentContext": (c_void_p,),
    "aclrtMalloc": (_HANDLE, c_size_t, c_int),
    "aclrtFree": (c_void_p,),
    "aclrtMallocHost": (_HANDLE, c_size_t),
    "aclrtFreeHost": (c_void_p,),
    "aclrtMemcpy": (c_void_p, c_size_t, c_void_p, c_size_t, c_int),
    "aclrtCreateStream": (_HANDLE,),
    "aclrtDestroyStream": (c_void_p,),
    "aclrtMemcpyAsync": (c_void_p, c_size_t, c_void_p, c_size_t, c_int, c_void_p),
    "aclrtCreateEventExWithFlag": (_HANDLE, c_uint32),
    "aclrtDestroyEvent": (c_void_p,),
    "aclrtRecordEvent": (c_void_p, c_void_p),
    "aclrtStreamWaitEvent": (c_void_p, c_void_p),
    "aclrtQueryEventStatus": (c_void_p, _INT),
    "aclrtSynchronizeEvent": (c_void_p,),
    "aclrtStreamQuery": (c_void_p, _INT),
    "aclrtSynchronizeStream": (c_void_p,),
}
#: An older CANN lacks these, and then also what they are needed for.
_NEWER: dict[str, tuple[Any, ...]] = {
    "aclmdlRICaptureGetInfo": (c_void_p, _INT, _HANDLE),
    "aclmdlRICaptureThreadExchangeMode": (_INT,),
    "aclrtGetDevicesTopo": (c_uint32, c_uint32, POINTER(c_uint64)),
    "aclsysGetVersionStr": (c_char_p, c_void_p),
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


def copy(target: int, source: int, nbytes: int, stream: int, kind: int = DEVICE_TO_DEVICE) -> None:
    if nbytes and target != source:
        call("aclrtMemcpyAsync", target, nbytes, source, nbytes, kind, stream)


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


def version() -> tuple[int, int] | None:
    text = ctypes.create_string_buffer(_VERSION_BYTES)
    with contextlib.suppress(CannError):
        call("aclsysGetVersionStr", b"runtime", text)
    found = re.match(rb"(\d+)\.(\d+)", text.value)
    return (int(found[1]), int(found[2])) if found else None


def is_capturing(stream: int) -> bool:
    """Whether the stream's work goes into a graph."""
    status = c_int()
    if _has("aclmdlRICaptureGetInfo"):
        with contextlib.suppress(CannError):  # as from a thread that has no context
            call("aclmdlRICaptureGetInfo", stream, ctypes.byref(status), ctypes.byref(c_void_p()))
    return bool(status.value)


@contextlib.contextmanager
def despite_captures() -> Iterator[None]:
    """In the default mode, a capture on any thread restricts what this one may call."""
    exchange, mode = "aclmdlRICaptureThreadExchangeMode", c_int(_RELAXED_CAPTURE)
    if not _has(exchange):
        yield
        return
    call(exchange, ctypes.byref(mode))
    try:
        yield
    finally:
        call(exchange, ctypes.byref(mode))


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
def _has(name: str) -> bool:
    with contextlib.suppress(CannError):
        return bool(_function(name))
    return False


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
            function.restype, function.argtypes = result, (_ARGUMENTS | _NEWER).get(name, ())
            return function
    raise CannError(f"{problems[0]}; install CANN and source its set_env.sh")
