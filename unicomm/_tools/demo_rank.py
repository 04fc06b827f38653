"""One rank of `unicomm demo`."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import unicomm as uc

from .installed import import_problem
from .terminal import console, table

_CONSTRUCTORS = {"numpy": "array", "torch": "tensor", "paddle": "to_tensor"}
_TOKENS, _HIDDEN, _TOP_K, _EXPERTS_PER_RANK = 64, 256, 2, 4
_TOLERANCE = 1e-5
_TIMED_CALLS = 21


class Trial(NamedTuple):
    op: str
    call: Callable[..., Any]
    inputs: list[Any]
    #: What one process computes from all ranks' inputs, in float64.
    expected: Any


def trials(rank: int, size: int) -> list[Trial]:
    random = np.random.default_rng(0)

    def everyone(*shape: int) -> Any:
        return random.standard_normal((size, *shape), np.float32)

    x, w, tall = everyone(_TOKENS, _HIDDEN), everyone(_HIDDEN, _HIDDEN), everyone(8 * size, _HIDDEN)
    wide, experts = x.astype(np.float64), _EXPERTS_PER_RANK * size
    ids = random.integers(0, experts, (size, _TOKENS, _TOP_K))[rank]
    weights = everyone(_TOKENS, _TOP_K)[rank]

    def moe(x: Any, ids: Any, weights: Any, gains: Any) -> Any:
        d = uc.moe_dispatch(x, ids, weights, experts)
        return uc.moe_combine(d.x * gains[d.topk_ids], d.handle, weights=d.topk_weights)

    gains = np.arange(1, experts + 1, dtype=np.float32)  # expert e multiplies by e + 1
    return [
        Trial("all_reduce", uc.all_reduce, [x[rank]], wide.sum(0)),
        Trial(
            "all_gather_matmul",
            uc.all_gather_matmul,
            [x[rank], w[rank]],
            wide.reshape(-1, _HIDDEN) @ w[rank],
        ),
        Trial(
            "matmul_reduce_scatter",
            uc.matmul_reduce_scatter,
            [tall[rank], w[rank]],
            (np.split(tall, size, 1)[rank].astype(np.float64) @ w).sum(0),
        ),
        Trial(
            "moe_dispatch + moe_combine",
            moe,
            [x[rank], ids, weights, np.split(gains, size)[rank]],
            wide[rank] * (weights * gains[ids]).sum(1, keepdims=True),
        ),
    ]


def measure(trial: Trial, framework: str, world: uc.Group) -> tuple[float, float]:
    """The relative error and the median seconds of a call, each on the worst rank."""
    inputs = [*map(getattr(sys.modules[framework], _CONSTRUCTORS[framework]), trial.inputs)]
    seconds = []
    for _ in range(_TIMED_CALLS):
        start = time.perf_counter()
        result = trial.call(*inputs)
        seconds.append(time.perf_counter() - start)
    got, error = result if framework == "numpy" else result.numpy(), np.inf
    if got.shape == trial.expected.shape and np.isfinite(got).all():
        error = np.abs(got - trial.expected).max() / np.abs(trial.expected).max()
    worst = uc.all_reduce(np.array([error, statistics.median(seconds)]), op="max", group=world)
    return float(worst[0]), float(worst[1])


def main() -> int:
    problems = {name: import_problem(name) for name in _CONSTRUCTORS}
    lineups = [[name] for name, problem in problems.items() if problem is None]
    world = uc.init()
    if ["torch"] in lineups and ["paddle"] in lineups and world.size > 1:
        lineups.append(["torch", "paddle"])
    title = f"{world.size} rank{'s' * (world.size > 1)} on CPU, float32, against one process"
    rows = table(title, ["frameworks", "op"], ["relative error", "µs a call", "result"])
    wrong, planned = 0, trials(world.rank, world.size)
    for lineup in lineups:
        for trial in planned:
            error, seconds = measure(trial, lineup[world.rank % len(lineup)], world)
            wrong += error > _TOLERANCE
            verdict = "WRONG" if error > _TOLERANCE else "ok"
            figures = f"{error:.1e}", f"{seconds * 1e6:,.0f}"
            rows.add_row(" + ".join(lineup), trial.op, *figures, verdict)
    if world.rank != 0:
        return 0
    out = console()
    out.print(rows)
    out.print(f"group.stats() on rank 0:\n{world.stats()}\n", highlight=False)
    for name, problem in problems.items():
        if problem:
            out.print(f"Skipped {name}: {problem}")
    out.print(f"{wrong} of {rows.row_count} results are wrong." if wrong else "All results match.")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
