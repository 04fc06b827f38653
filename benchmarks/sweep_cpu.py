"""The sweep of sweep.py on CPU, eagerly: `unicomm run -n 2 benchmarks/sweep_cpu.py [PATTERN]`.

It has the points of the job's size and those of one rank, without the longest.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from sizes import IS_TINY
from sweep import Figure, Point, chosen_points, expected_of, report, step, verify

import unicomm as uc
from unicomm._tools.bench import timing

_MOST_TOKENS, _MOST_IN_A_GEMM = (1, 0) if IS_TINY else (1500, 200)
_BATCHES = 1 if IS_TINY else 5


def fits(point: Point, size: int) -> bool:
    most = _MOST_IN_A_GEMM if point.case.has_gemm else _MOST_TOKENS
    return point.size in (1, size) and point.tokens <= most and point.case.runs_on_cpu


def measure(point: Point, world: uc.Group) -> Figure | None:
    group = world if point.size == world.size else world.subgroup([world.rank])
    ranks: Any = SimpleNamespace(
        size=group.size, device="cpu", blocks=0, groups={group.rank: group}
    )
    torch.manual_seed(0)  # each rank makes everyone's operands
    work = point.case.make(ranks, point.tokens, point.model)
    if len(work.forms) == 1:
        return None
    expected, grads = expected_of(work, point.backward)

    def is_right(name: str, results: list[Any], calls: int) -> bool:
        verify(f"{point}, {name}", work, {0: results}, [expected[group.rank]])
        return True

    case = timing.Case(point.case.name, str(point), 0, 0)
    for name, form in work.forms.items():
        call = partial(step, ranks, work, form, grads, group.rank)
        case.contenders[name] = [timing.Variant(call, partial(is_right, name))]
    timings = timing.measure(case, _BATCHES, world)["timings"]
    return Figure(point, "eager", {name: each["microseconds"] for name, each in timings.items()})


if __name__ == "__main__":
    world = uc.init()
    figures = [measure(point, world) for point in chosen_points(__doc__) if fits(point, world.size)]
    if world.rank == 0:
        print("times are microseconds a call")
        report([*filter(None, figures)])
