"""Ranks that reduce bfloat16 CUDA tensors, timed by replaying graphs to leave the host out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import unicomm as uc

from ..._contracts.spec import Device
from ..one_gpu import OneGpu

_CALLS = 50


class _GpuRig:
    sizes: Sequence[int] = [1 << power for power in range(10, 27)]

    def __init__(self, groups: list[uc.Group]) -> None:
        self.groups, self.device = groups, Device("cuda", torch.cuda.current_device())

    def load(self, nbytes: int) -> None:
        def of(rank: int) -> Any:
            seeded = torch.Generator().manual_seed(rank)  # on the host: the same on every GPU
            values = torch.randint(-4, 5, [nbytes // 2], generator=seeded, dtype=torch.int8)
            return values.cuda().bfloat16()

        self.inputs = [of(group.rank) for group in self.groups]
        self._expected = sum(map(of, range(self.groups[0].size)))
        self._outputs = [torch.empty_like(x) for x in self.inputs]

    def is_right(self) -> bool:
        return all(torch.equal(out, self._expected) for out in self._outputs)

    def _call(self, index: int) -> None:
        uc.all_reduce(self.inputs[index], out=self._outputs[index], group=self.groups[index])

    def _spoil(self) -> None:
        for out in self._outputs:
            out.fill_(torch.nan)


class ProcessRig(_GpuRig):
    """A process for each GPU."""

    def __init__(self) -> None:
        self._world = uc.init()
        torch.cuda.set_device(self._world.rank)
        super().__init__([self._world])

    def run(self) -> None:
        self._spoil()
        self._call(0)
        self._world.check()

    def microseconds(self) -> float:
        graph = torch.cuda.CUDAGraph()
        # Other threads watch for faults, and must not invalidate the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(_CALLS):
                self._call(0)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._spoil()
        graph.replay()  # brings the ranks into step
        start.record()
        graph.replay()
        end.record()
        self._world.check()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / _CALLS

    def gather(self, value: Any) -> list[Any]:
        return self._world._owner.planner.peers.gather(value)


class ThreadRig(_GpuRig):
    """Threads that share a GPU."""

    def __init__(self, size: int) -> None:
        self._ranks = OneGpu(size)
        super().__init__(self._ranks.groups)

    def run(self) -> None:
        self._spoil()
        self._ranks.each(self._call)
        self._ranks.check()

    def microseconds(self) -> float:
        return self._ranks.microseconds(self._call, self._spoil, _CALLS)

    def gather(self, value: Any) -> list[Any]:
        return [value]
