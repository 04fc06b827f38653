"""Launches a loaded kernel."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

from cuda.bindings import driver as cu

from _unicomm_gpu.driver import Gpu, checked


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
