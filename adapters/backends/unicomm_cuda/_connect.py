"""Sets up the `cuda` backend for a group, and proves that it works before anyone relies on it."""

from __future__ import annotations

from functools import partial

import numpy as np
from cuda.bindings import driver as cu

from _unicomm_shared.gpu.driver import CudaError, checked, gpu
from unicomm import UnsupportedError
from unicomm.plugin import Connection, Device, DType, Peers

from . import _layout
from ._all_reduce import AllReduce
from ._arena import Arena
from ._topology import Topology, agree_on_topology
from ._unmapped import Unmapped

_MIN_CAPABILITY = 80
_SELF_TEST_SECONDS = 20
_SELF_TEST_ELEMENTS = 2048
_FLOAT32 = DType("float32", 4)


def connect(peers: Peers, device: Device) -> Connection:
    capability = gpu(device.ordinal).capability
    too_old = capability < _MIN_CAPABILITY
    peers.agree(f"sm_{capability} is older than sm_{_MIN_CAPABILITY}" if too_old else None)
    topology = agree_on_topology(peers, gpu(device.ordinal).uuid)
    map_peers = partial(_tested_arena, peers, device, topology)
    reason = topology.leaves_all_to_nccl(peers.size)
    return Unmapped(reason, map_peers) if reason else map_peers()


def _tested_arena(peers: Peers, device: Device, topology: Topology) -> Arena:
    arena = Arena(peers, device, topology)
    try:
        arena.set_timeout(_SELF_TEST_SECONDS)
        for algorithm in ("push", "two_shot"):
            _self_test(arena, algorithm)
        arena.set_timeout(peers.timeout)
    except UnsupportedError:
        arena.close()
        raise
    return arena


def _self_test(arena: Arena, algorithm: str) -> None:
    rank, size = arena.peers.rank, arena.peers.size
    pattern = np.arange(_SELF_TEST_ELEMENTS, dtype=np.float32)
    values, address = pattern * (rank + 1), arena.address + _layout.SELF_TEST_AT
    reduce = arena.together(lambda: AllReduce(arena, algorithm, _FLOAT32, values.size, "sum"))

    def test() -> None:
        with arena.gpu.private_stream() as stream:
            checked(cu.cuMemcpyHtoDAsync(address, values.ctypes.data, values.nbytes, stream))
            reduce(address, address, stream)
            arena.gpu.wait([stream])
            checked(cu.cuMemcpyDtoHAsync(values.ctypes.data, address, values.nbytes, stream))
        if not np.array_equal(values, pattern * (size * (size + 1) // 2)):
            raise CudaError(f"the {algorithm} self-test over peer memory failed")

    arena.together(test)
