"""Ranks that run a collective on bfloat16 CUDA tensors, timed in graphs to leave the host out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

import unicomm as uc

from .._contracts.spec import Device
from .one_gpu import OneGpu

_CALLS = 50
#: A rank's result, from the stack of all ranks' inputs.
_DENSE: dict[str, Callable[[Any, int], Any]] = {
    "all_reduce": lambda parts, rank: parts.sum(0),
    "all_gather": lambda parts, rank: parts.flatten(),
    "reduce_scatter": lambda parts, rank: parts.sum(0).view(len(parts), -1)[rank],
    "all_to_all": lambda parts, rank: parts.view(len(parts), len(parts), -1)[:, rank].flatten(),
    "broadcast": lambda parts, rank: parts[0],
}


class _GpuRig:
    sizes: Sequence[int] = [1 << power for power in range(10, 27)]

    def __init__(self, groups: list[uc.Group]) -> None:
        self.groups, self.device = groups, Device("cuda", torch.cuda.current_device())

    def load(self, op: str, nbytes: int) -> None:
        """`nbytes` is the larger of input and output, rounded down to equal shares."""
        size = self.groups[0].size
        share = max(nbytes // 2 // size, 1)

        def of(rank: int) -> Any:
            seeded = torch.Generator().manual_seed(rank)  # on the host: the same on every GPU
            length = share if op == "all_gather" else share * size
            return torch.randint(-4, 5, [length], generator=seeded, dtype=torch.int8).cuda()

        parts, self._op = torch.stack([*map(of, range(size))]), getattr(uc, op)
        self.inputs = [parts[group.rank].bfloat16() for group in self.groups]
        self._expected = [_DENSE[op](parts, group.rank).bfloat16() for group in self.groups]
        self._outputs = [*map(torch.empty_like, self._expected)]

    def is_right(self) -> bool:
        return all(map(torch.equal, self._outputs, self._expected))

    def _call(self, index: int) -> None:
        self._op(self.inputs[index], out=self._outputs[index], group=self.groups[index])

    def _spoil(self) -> None:
        for out in self._outputs:
            out.fill_(torch.nan)


class ProcessRig(_GpuRig):
    """A process for each GPU."""

    def __init__(self, world: uc.Group) -> None:
        self._world = world
        torch.cuda.set_device(world.rank % torch.cuda.device_count())
        super().__init__([self._world])

    def run(self) -> None:
        self._spoil()
        self._call(0)
        self._world.check()

    def microseconds(self) -> float:
        graph = torch.cuda.CUDAGraph()
        # Other threads watch for faults, and must not invalidate the capture.
        with self._world.capturing(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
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
