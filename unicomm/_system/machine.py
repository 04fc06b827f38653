"""What hardware this process can use."""

from __future__ import annotations

import ctypes
import os
import platform
from pathlib import Path


def cores() -> int:
    return len(os.sched_getaffinity(0))


def cpu_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name" and value.strip() != "unknown":
            return value.strip()
    return platform.machine()


def cuda_names() -> list[str]:
    """Asks the driver, so that it needs no framework or extra. Raises OSError if it cannot."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise OSError("no NVIDIA driver (libcuda.so.1)") from None

    def call(function: str, *args: object) -> None:
        if status := getattr(driver, function)(*args):
            raise OSError(f"{function} failed with CUDA error {status}")

    count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    names = []
    for index in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDeviceGetName", name, len(name), device)
        names.append(name.value.decode())
    return names
