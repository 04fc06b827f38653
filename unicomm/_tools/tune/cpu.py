"""Ranks as processes that reduce float32 arrays."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import unicomm as uc

from ..._contracts.spec import CPU

_BATCH_SECONDS = 0.02
_TRIAL_CALLS = 5


class CpuRig:
    device = CPU
    sizes: Sequence[int] = [1 << power for power in range(6, 23)]

    def __init__(self) -> None:
        self._world = uc.init()
        self.groups = [self._world]

    def load(self, op: str, nbytes: int) -> None:
        """On CPU only all-reduce is tuned."""

        def of(rank: int) -> Any:
            return np.random.default_rng(rank).integers(-99, 100, nbytes // 4).astype(np.float32)

        self.inputs = [of(self._world.rank)]
        self._expected = sum(map(of, range(self._world.size)))
        self._out = np.empty_like(self.inputs[0])

    def run(self) -> None:
        self._seconds(1)

    def is_right(self) -> bool:
        return bool(np.array_equal(self._out, self._expected))

    def microseconds(self) -> float:
        calls = int(_BATCH_SECONDS / max(self.gather(self._seconds(_TRIAL_CALLS))))
        return self._seconds(max(calls, _TRIAL_CALLS)) * 1e6

    def gather(self, value: Any) -> list[Any]:
        return self._world._owner.planner.peers.gather(value)

    def _seconds(self, calls: int) -> float:
        (x,), out, world = self.inputs, self._out, self._world
        out.fill(np.nan)
        world.barrier()
        uc.all_reduce(x, out=out, group=world)  # ranks leave a barrier at different times
        start = time.perf_counter()
        for _ in range(calls):
            uc.all_reduce(x, out=out, group=world)
        return (time.perf_counter() - start) / calls
