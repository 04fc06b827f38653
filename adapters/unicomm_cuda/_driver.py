"""The CUDA driver, as far as unicomm needs it. The `nccl` backend shares this module."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from cuda.bindings import driver as cu

from ._compile import compile_module

_Attribute = cu.CUdevice_attribute


class CudaError(RuntimeError):
    pass


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call."""
    if result[0]:
        raise CudaError(f"the CUDA driver reports {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


class Gpu:
    """A device's primary context, which the frameworks use too. `with` makes it current."""

    def __init__(self, ordinal: int) -> None:
        self.handle = checked(cu.cuDeviceGet(ordinal))
        self._context = checked(cu.cuDevicePrimaryCtxRetain(self.handle))
        self.uuid = bytes(checked(cu.cuDeviceGetUuid(self.handle)).bytes).hex()
        self.processors, major, minor = (
            checked(cu.cuDeviceGetAttribute(attribute, self.handle))
            for attribute in (
                _Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability: int = 10 * major + minor
        self._lock = threading.Lock()
        self._modules: dict[object, Any] = {}

    def __enter__(self) -> None:
        checked(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()

    def function(self, module: str, macros: Mapping[str, object], name: str) -> Any:
        key = module, *macros.items()
        if key not in self._modules:
            with self._lock, self:
                if key not in self._modules:
                    cubin = compile_module(module, macros, f"sm_{self.capability}")
                    self._modules[key] = _load(cubin)
        return self._modules[key][name]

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


def _load(cubin: bytes) -> dict[str, Any]:
    """All of a module's kernels at once: loading one later could wait for a spinning kernel."""
    module = checked(cu.cuModuleLoadData(cubin))
    count = checked(cu.cuModuleGetFunctionCount(module))
    functions = checked(cu.cuModuleEnumerateFunctions(count, module))
    for function in functions:
        checked(cu.cuFuncLoad(function))
    return {checked(cu.cuFuncGetName(function)).decode(): function for function in functions}


@functools.cache
def _gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)


_gpu_lock = threading.Lock()


def gpu(ordinal: int) -> Gpu:
    with _gpu_lock:  # ranks that are threads must share one, and its modules
        return _gpu(ordinal)


class Allocation:
    """Memory that is released with its last reference."""

    def __init__(self, device: Gpu, address: int, free: Callable[[int], Any]) -> None:
        self.address = address
        weakref.finalize(self, _release, device, address, free).atexit = False


def _release(device: Gpu, address: int, free: Callable[[int], Any]) -> None:
    with contextlib.suppress(CudaError), device:  # after a fault the context takes no more calls
        free(address)


def float_word(value: float) -> int:
    """A double as a word of a kernel's argument."""
    return int.from_bytes(struct.pack("<d", value), "little")


class Launch:
    """A kernel with its grid and its one argument: a struct of 8-byte `words`."""

    def __init__(
        self,
        device: Gpu,
        blocks: int,
        threads: int,
        words: list[int],
        overlap: bool = False,
        cluster: int = 1,
    ) -> None:
        self.words: Any = (ctypes.c_uint64 * len(words))(*words)
        self._arguments = ctypes.c_void_p(ctypes.addressof(self.words))
        self._arguments_address = ctypes.addressof(self._arguments)
        self._device, self._stream = device, 0
        config = self._config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX = blocks, threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        if overlap and device.capability >= 90:  # the kernel itself waits for its predecessor
            attribute = cu.CUlaunchAttribute()
            attribute.id = (
                cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            attribute.value.programmaticStreamSerializationAllowed = 1
            clustering = cu.CUlaunchAttribute()
            clustering.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            clustering.value.clusterDim.x = cluster
            clustering.value.clusterDim.y = clustering.value.clusterDim.z = 1
            config.attrs, config.numAttrs = [attribute, clustering], 1 + (cluster > 1)

    def __call__(self, function: Any, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        # Asking first whether the context is current would cost as much as a tenth of the launch.
        if cu.cuLaunchKernelEx(self._config, function, self._arguments_address, 0)[0]:
            with self._device:
                checked(cu.cuLaunchKernelEx(self._config, function, self._arguments_address, 0))
