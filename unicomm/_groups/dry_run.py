"""A group for a dry run, in which one process stands for one rank, and no peer will ever come.

It is a group of one that plans as that rank of many. Results have their real shapes and memory, and
each peer seems to send what this rank sends to itself.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .._contracts.backend import Call, Implementation, Region, Runner
from .._contracts.errors import UnsupportedError
from .._contracts.op import Tensors
from .._contracts.spec import Device, Spec, Tensor
from .._health.stats import Stats
from .._planning.planner import Planner
from .._transport.peers import Peers
from .group import Group

#: The steps that every backend has.
_MOVES = ("exchange_bytes", "send", "recv")


class DryGroup(Group):
    def __init__(
        self, rank: int, job_ranks: Sequence[int], timeout: float, deterministic: bool
    ) -> None:
        key, size = secrets.token_hex(16), len(job_ranks)
        super().__init__(key, 0, 1, timeout, deterministic, job_rank=job_ranks[rank])
        self._job_ranks = tuple(job_ranks)
        owner, alone = self._owner, self._owner.planner
        peers = _AbsentPeers(alone, rank, size)
        planner = _DryPlanner(peers, owner.monitor, alone.capabilities, deterministic)
        alone.close()
        owner.rank, owner.size, owner.planner = rank, size, planner
        owner.pair_planner = lambda peer: owner.planner  # type: ignore[method-assign]

    def stats(self, *, reset: bool = False) -> Stats:
        stats = super().stats(reset=reset)
        return Stats(stats.calls, stats.bytes, [0.0] * self.size)

    def shrink(self) -> NoReturn:
        raise UnsupportedError("shrink: the group is of a dry run, and has no other ranks to lose")

    def _part(self, op: str, name: str, ranks: list[int], needs_parent: bool) -> Group:
        settings = self._owner.monitor.timeout, self._owner.planner.deterministic
        return DryGroup(ranks.index(self.rank), [self._job_ranks[r] for r in ranks], *settings)


class _AbsentPeers(Peers):
    def __init__(self, alone: Planner, rank: int, size: int) -> None:
        super().__init__(None, alone.monitor, [0])
        self.rank, self.size, self.names = rank, size, [*range(size)]
        self.hosts, self.in_process = [0] * size, [False] * size

    def gather(self, value: Any) -> list[Any]:
        return super().gather(value) * self.size


class _DryPlanner(Planner):
    def choose(
        self, call: Call, unusable: Callable[[str, Device], str | None]
    ) -> tuple[Implementation | None, dict[str, str]]:
        return None, {}

    def connect_all(self, device: Device) -> None:
        pass

    def runner(self, call: Call) -> Runner:
        return _mirror(call) if call.op in _MOVES else self.portable(call)


def _mirror(call: Call) -> Runner:
    """What does not arrive is zeros, so that counts and ids that travel stay possible."""
    framework = call.framework

    def elements(tensor: Tensor, spec: Spec, region: Region, nbytes: int) -> Tensor:
        first, count = region.offset // spec.dtype.itemsize, nbytes // spec.dtype.itemsize
        return framework.reshape(tensor, (spec.numel,))[first : first + count]

    def clear(tensor: Tensor) -> None:
        framework.copy(tensor, framework.zeros(framework.spec(tensor)))

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        if call.op == "recv":
            clear(outputs[0])
        for route in call.params.get("routes", ()):
            source = inputs[route.source], call.inputs[route.source], route.send[call.rank]
            target = outputs[route.target], call.outputs[route.target]
            for region in (region for region in route.recv if region.nbytes):
                known = min(region.nbytes, source[2].nbytes)
                if known < region.nbytes:
                    clear(elements(*target, region, region.nbytes))
                if known:
                    framework.copy(elements(*target, region, known), elements(*source, known))

    return run
