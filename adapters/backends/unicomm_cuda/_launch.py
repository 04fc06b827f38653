"""Launches a loaded kernel."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as cu

from _unicomm_shared.gpu.driver import Gpu, checked

from ._layout import THREADS, ceil_div, round_up

if TYPE_CHECKING:
    from ._arena import Arena

#: So few waiting blocks cost a GEMM less than a gate would cost the call.
_UNGATED_BLOCKS = 4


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
        attributes = []
        if overlap and device.capability >= 90:  # the kernel itself waits for its predecessor
            attributes.append(early := cu.CUlaunchAttribute())
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
        if cluster > 1:
            attributes.append(clustering := cu.CUlaunchAttribute())
            clustering.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            clustering.value.clusterDim.x = cluster
            clustering.value.clusterDim.y = clustering.value.clusterDim.z = 1
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)

    def __call__(self, function: Any, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        # Asking first whether the context is current would cost as much as a tenth of the launch.
        if cu.cuLaunchKernelEx(self._config, function, self._arguments_address, 0)[0]:
            with self._device:
                checked(cu.cuLaunchKernelEx(self._config, function, self._arguments_address, 0))


class PeerLaunch(Launch):
    """A kernel that waits for its peers. Its argument is `words`, and then Peers of peers.cuh.

    A block holds an SM while it waits. So under `max_sms` the grid runs in waves, one launch after
    another. Block b needs only the peers' block b, and every rank reaches its blocks in rising
    order, so ranks whose waves differ cannot deadlock.
    """

    def __init__(
        self,
        arena: Arena,
        blocks: int,
        threads: int,
        words: list[int],
        overlap: bool = True,
        cluster: int = 1,
    ) -> None:
        words = [*words, *arena.peer_words, 0, blocks]
        super().__init__(arena.gpu, blocks, threads, words, overlap, cluster)
        self._peers, self._blocks, self._cluster = arena.peers, blocks, cluster
        #: By `max_sms`. Making a launch takes longer than using one.
        self._waves: dict[int, list[tuple[Launch, memoryview]]] = {}
        self._shared_words = _all_but_blocks(self)

    def __call__(self, function: Any, stream: int) -> None:
        max_sms = self._peers.max_sms
        if max_sms is None or max_sms >= 2 * self._blocks:  # twice, as the next may start early
            Launch.__call__(self, function, stream)
        else:
            self._in_waves(function, stream, max_sms)

    def _in_waves(self, function: Any, stream: int, max_sms: int) -> None:
        if max_sms not in self._waves:
            self._waves[max_sms] = [(wave, _all_but_blocks(wave)) for wave in self._split(max_sms)]
        for wave, words in self._waves[max_sms]:
            words[:] = self._shared_words
            wave(function, stream)

    def _split(self, max_sms: int) -> Iterator[Launch]:
        longest = max(max_sms // self._cluster, 1) * self._cluster
        waves = ceil_div(self._blocks, longest)
        length = round_up(ceil_div(self._blocks, waves), self._cluster)
        for first in range(0, self._blocks, length):
            words = [*self.words[:-2], first, self._blocks]
            # With no early start, in which the next wave would hold SMs beside this one.
            blocks, threads = min(length, self._blocks - first), self._config.blockDimX
            yield Launch(self._device, blocks, threads, words, False, self._cluster)


def _all_but_blocks(launch: Launch) -> memoryview:
    """As bytes. Copying a slice of the words would make a Python integer of each."""
    return memoryview(launch.words).cast("B")[:-16]


class FittedLaunch(Launch):
    """A kernel that waits for its peers, and works with any number of blocks on each rank.

    Under `max_sms`, `gate` is a function that first waits for them on one SM.
    """

    def __init__(
        self,
        arena: Arena,
        blocks: int,
        words: list[int],
        shared_bytes: int = 0,
        gate: Any = None,
        threads: int = THREADS,
    ) -> None:
        peer_words = [*arena.peer_words, 0, 0]
        super().__init__(arena.gpu, blocks, threads, [*words, *peer_words], True)
        self._config.sharedMemBytes = shared_bytes
        self._peers, self._blocks, self._attributes = arena.peers, blocks, self._config.numAttrs
        self._gate = None if gate is None else partial(Launch(arena.gpu, 1, 32, peer_words), gate)
        self._max_sms: int | None = None
        self._is_gated = False

    def __call__(self, function: Any, stream: int) -> None:
        if self._peers.max_sms != self._max_sms:
            self._fit(self._peers.max_sms)
        if self._is_gated and self._gate:
            self._gate(stream)
        Launch.__call__(self, function, stream)

    def _fit(self, max_sms: int | None) -> None:
        self._max_sms, blocks = max_sms, min(max_sms or self._blocks, self._blocks)
        self._config.gridDimX = blocks
        # An early start would hold SMs beside those of the kernel before.
        is_bounded = max_sms is not None and max_sms < 2 * blocks
        self._config.numAttrs = 0 if is_bounded else self._attributes
        self._is_gated = is_bounded and blocks > _UNGATED_BLOCKS
