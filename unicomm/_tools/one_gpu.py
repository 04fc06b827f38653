"""Ranks as threads that share one GPU, a stream each, so that their kernels run side by side.

Processes take turns on a GPU, milliseconds at a time; only this way are microseconds measurable.
Set CUDA_DEVICE_MAX_CONNECTIONS=32 before CUDA starts, or streams share a queue and block.
"""

from __future__ import annotations

import contextlib
import gc
import secrets
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .. import Group, UnsupportedError, all_reduce, explain

_HEAD_START_CYCLES = 2_000_000


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Freeing a closed group's memory waits for the device, where peers may wait for this rank."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class OneGpu:
    device = "cuda"

    def __init__(self, size: int, timeout: float = 20) -> None:
        self.size, key = size, secrets.token_hex(16)
        self.streams = [torch.cuda.Stream() for _ in range(size)]
        self.groups: list[Group] = self.each(lambda rank: Group(key, rank, size, timeout, False))

    @property
    def blocks(self) -> int:
        """Each rank's budget of SMs."""
        probe = torch.zeros(1, device="cuda")
        self.each(lambda rank: all_reduce(probe, group=self.groups[rank]))
        connections = self.groups[0]._owner.planner.connections
        if "cuda" not in connections:
            raise UnsupportedError(explain("all_reduce", probe, group=self.groups[0]))
        return int(connections["cuda"][0].blocks)  # type: ignore[attr-defined]

    def each(self, work: Callable[[int], Any]) -> list[Any]:
        """Runs `work(rank)` on every rank's thread and stream, and waits for the device."""

        def on_stream(rank: int) -> Any:
            torch.cuda.set_device(self.streams[rank].device)  # gives the thread its context
            with torch.cuda.stream(self.streams[rank]):
                return work(rank)

        torch.cuda.synchronize()
        with _without_collections(), ThreadPoolExecutor(self.size) as threads:
            results = list(threads.map(on_stream, range(self.size)))
        torch.cuda.synchronize()
        return results

    def capture(self, call: Callable[[int], Any], calls: int = 1) -> list[Any]:
        """For each rank, a CUDA graph of `call(rank)` repeated. The call must have run before."""
        graphs = [torch.cuda.CUDAGraph() for _ in range(self.size)]
        endings = [contextlib.ExitStack() for _ in graphs]
        for rank, graph in enumerate(graphs):
            endings[rank].enter_context(self.groups[rank].capturing())
            with torch.cuda.stream(self.streams[rank]):
                graph.capture_begin()
                for _ in range(calls):
                    call(rank)
                graph.capture_end()
        self.each(lambda rank: endings[rank].close())  # all ranks at once, as it is collective
        return graphs

    def replay(self, graphs: list[Any]) -> float:
        """Microseconds from the common start of the ranks' graphs to the end of the last."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)  # so that every graph is queued before any starts
        start.record()
        for graph, stream in zip(graphs, self.streams, strict=True):
            stream.wait_event(start)
            with torch.cuda.stream(stream):
                graph.replay()
        for stream in self.streams:
            torch.cuda.current_stream().wait_stream(stream)
        end.record()
        end.synchronize()
        self.check()
        return float(start.elapsed_time(end)) * 1000

    def microseconds(
        self, call: Callable[[int], Any], reset: Callable[[], Any], calls: int = 200
    ) -> float:
        """The time of a call: the median of 5 replays. `reset` spoils the results before each."""
        self.each(call)
        graphs, times = self.capture(call, calls), []
        for _ in range(6):
            reset()
            times.append(self.replay(graphs) / calls)
        return statistics.median(times[1:])

    def check(self) -> None:
        for group in self.groups:
            group.check()

    def __enter__(self) -> OneGpu:
        return self

    def __exit__(self, *exception: object) -> None:
        for group in self.groups:
            group.close()
