"""The CUDA driver, as far as unicomm needs it."""

from __future__ import annotations

import contextlib
import ctypes
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cuda.bindings import driver as cu

_Attribute = cu.CUdevice_attribute


class CudaError(RuntimeError):
    pass


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call."""
    if result[0]:
        raise CudaError(f"the CUDA driver reports {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def capabilities() -> list[int]:
    """Of each visible GPU, such as 90 for sm_90. It makes no context."""
    ordinals = range(checked(cu.cuDeviceGetCount()))
    return [_capability(checked(cu.cuDeviceGet(ordinal))) for ordinal in ordinals]


def _capability(device: Any) -> int:
    major = _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    minor = _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
    tens, ones = (int(checked(cu.cuDeviceGetAttribute(part, device))) for part in (major, minor))
    return 10 * tens + ones


class Gpu:
    """A device's primary context, which the frameworks use too. `with` makes it current."""

    def __init__(self, ordinal: int) -> None:
        self.handle = checked(cu.cuDeviceGet(ordinal))
        self._context = checked(cu.cuDevicePrimaryCtxRetain(self.handle))
        self.uuid = bytes(checked(cu.cuDeviceGetUuid(self.handle)).bytes).hex()
        count = _Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.processors = checked(cu.cuDeviceGetAttribute(count, self.handle))
        self.capability = _capability(self.handle)

    def __enter__(self) -> None:
        checked(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()

    def allocate(self, nbytes: int) -> Allocation:
        with self:
            return Allocation(self, int(checked(cu.cuMemAlloc(nbytes))), cu.cuMemFree)

    def pinned_words(self, count: int) -> tuple[Any, int]:
        """Zeroed int64 words in host memory, and the address at which kernels see them."""
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        with self:
            address = int(checked(cu.cuMemHostAlloc(8 * count, flags)))
        words: Any = (ctypes.c_int64 * count).from_address(address)
        words.allocation = Allocation(self, address, cu.cuMemFreeHost)
        words[:] = [0] * count
        return words, address

    @contextlib.contextmanager
    def private_stream(self) -> Iterator[int]:
        """A stream for set-up, which ignores the user's work and is waited for at the end."""
        with self:
            stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                yield int(stream)
                self.wait([int(stream)])
            finally:
                cu.cuStreamDestroy(stream)

    def wait(self, streams: Iterable[int], poll: Callable[[], None] = lambda: None) -> None:
        """Waits for the streams in a way that Ctrl-C and `poll` can end."""
        with self:
            for stream in streams:
                start = time.monotonic()
                while (result := cu.cuStreamQuery(stream))[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                    if (waited := time.monotonic() - start) > 0.001:
                        poll()
                        time.sleep(min(waited / 10, 0.01))
                checked(result)


_gpus: dict[int, Gpu] = {}


def gpu(ordinal: int) -> Gpu:
    """Ranks that are threads must share one, and so its kernels: the first to be stored wins."""
    return _gpus.get(ordinal) or _gpus.setdefault(ordinal, Gpu(ordinal))


class Allocation:
    """Memory that is released with its last reference."""

    def __init__(self, device: Gpu, address: int, free: Callable[[int], Any]) -> None:
        self.address = address
        weakref.finalize(self, _release, device, address, free).atexit = False


def _release(device: Gpu, address: int, free: Callable[[int], Any]) -> None:
    with contextlib.suppress(CudaError), device:  # after a fault the context takes no more calls
        free(address)


def copy(target: int, source: int, nbytes: int, stream: int) -> None:
    checked(cu.cuMemcpyAsync(target, source, nbytes, stream))
