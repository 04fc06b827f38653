"""Every dense op beside its unfused form and its peers: `python benchmarks/sweep.py [PATTERN]`.

Ranks are threads that share one GPU. A ratio is the fastest other form's time over unicomm's, and
the worst come first. PATTERN is a regular expression for labels such as
"mlp W=8 tokens=8192 Llama-8B backward". sweep_cases.py has the cases.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import torch
from sweep_cases import CASES, Case, Model, Work

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu

_REPEATS = 3
#: For eager calls of few tokens, which an unsteady host bounds.
_SHORT_REPEATS = 9

#: Makes a rank's call, and returns its result and then its gradients.
Step = Callable[[int], list[Any]]


class Point(NamedTuple):
    case: Case
    size: int
    tokens: int
    model: Model
    backward: bool

    def __str__(self) -> str:
        direction = "backward" if self.backward else "forward"
        return f"{self.case.name} W={self.size} tokens={self.tokens} {self.model.name} {direction}"


class Figure(NamedTuple):
    point: Point
    mode: str
    #: By form, in microseconds.
    times: dict[str, float]

    @property
    def ratio(self) -> float:
        others = (time for form, time in self.times.items() if form != "unicomm")
        return min(others) / self.times["unicomm"]

    def __str__(self) -> str:
        cells = ", ".join(f"{form} {time:.1f}" for form, time in self.times.items())
        return f"{self.ratio:.2f} {self.point}, {self.mode}: {cells}"


def points(pattern: str) -> list[Point]:
    """The models take turns, as all of them at every point would take several times as long."""
    found = [
        Point(case, size, tokens, case.models[(row + column) % len(case.models)], backward)
        for case in CASES
        for row, size in enumerate(case.sizes)
        for column, tokens in enumerate(case.tokens)
        for backward in (False, True)[: 1 + case.has_backward]
    ]
    return [point for point in found if re.search(pattern, str(point))]


def sweep(chosen: Sequence[Point]) -> Iterator[Figure]:
    for size, has_gemm in sorted({(point.size, point.case.has_gemm) for point in chosen}):
        with OneGpu(size) as ranks:
            prepare(ranks, has_gemm)
            for point in chosen:
                if (point.size, point.case.has_gemm) == (size, has_gemm):
                    print(point, file=sys.stderr)  # a peer's kernel has no timeout, and may hang
                    yield from measure(ranks, point)


def prepare(ranks: OneGpu, leaves_sms: bool = False) -> None:
    assert ranks.blocks
    # A GEMM's cluster of blocks needs neighbouring SMs, which the waiting ranks must leave free.
    if leaves_sms:
        ranks.each(lambda rank: ranks.groups[rank].configure(max_sms=64 // ranks.size))
    square = torch.ones(64, 64, device="cuda").bfloat16()
    for stream in ranks.streams:  # each gets cuBLAS's workspace
        with torch.cuda.stream(stream):
            torch.addmm(square[0], square, square) @ square


def measure(ranks: OneGpu, point: Point) -> list[Figure]:
    torch.cuda.empty_cache()  # later, freeing memory would wait for a rank that waits
    work = point.case.make(ranks, point.tokens, point.model)
    expected, grads = expected_of(work, point.backward)
    forms = [(name, partial(step, ranks, work, form, grads)) for name, form in work.forms.items()]
    if not point.backward:
        forms += [(name, lambda rank, call=call: [call(rank)]) for name, call in work.peers()]
    calls = 10 if point.tokens < 1000 else 5 if point.tokens < 2000 else 2
    timers = [(name, _Timer(ranks, form, calls)) for name, form in forms]
    figures = []
    for mode, run in (("graph", _Timer.replayed), ("eager", _Timer.eager)):
        # Peers are launched through ctypes, so only their device time means anything.
        timed = timers if mode == "graph" else timers[: len(work.forms)]
        # The forms take turns, as the GPU's clock follows its load. The first round warms up.
        repeats = _SHORT_REPEATS if mode == "eager" and point.tokens < 1000 else _REPEATS
        rounds = [[run(timer) for _, timer in timed] for _ in range(1 + repeats)][1:]
        times: dict[str, float] = {}
        for (name, timer), *samples in zip(timed, *rounds, strict=True):
            verify(f"{point}, {mode}, {name}", work, timer.latest, expected)
            times[name] = min(statistics.median(samples), times.get(name, float("inf")))
        if len(times) > 1:
            figures.append(Figure(point, mode, times))
    return figures


def step(ranks: OneGpu, work: Work, form: Any, grads: list[Any] | None, rank: int) -> list[Any]:
    own = [operand[rank] for operand in work.operands]
    if grads is None:
        return [form(ranks.groups[rank], *own)]
    leaves = [operand.detach().requires_grad_() for operand in own]
    with torch.autograd.set_multithreading_enabled(False):
        result = form(ranks.groups[rank], *leaves)
        return [result.detach(), *torch.autograd.grad(result, leaves, grads[rank])]


def expected_of(work: Work, backward: bool) -> tuple[list[list[Any]], list[Any] | None]:
    """What each rank's step returns, and the gradient of each rank's result."""
    operands = [[_values(own).requires_grad_(backward) for own in each] for each in work.operands]
    torch.backends.cuda.matmul.allow_tf32 = True  # which holds bfloat16 operands exactly
    try:
        results = work.dense(*operands)
        if not backward:
            return [[result] for result in results], None
        grads = [torch.randn_like(result, dtype=torch.bfloat16) for result in results]
        sum((result * grad).sum() for result, grad in zip(results, grads, strict=True)).backward()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    by_rank = zip(results, *operands, strict=True)
    return [[result.detach(), *(leaf.grad for leaf in own)] for result, *own in by_rank], grads


def _values(tensor: Any) -> Any:
    """As a new float32 tensor."""
    if not isinstance(tensor, uc.FP8):
        return tensor.detach().to(torch.float32, copy=True)
    data, scales = tensor
    if len(scales) < len(data):  # a scale for each tile
        scales = scales.repeat_interleave(128, 0)[: len(data)]
    scales = scales.repeat_interleave(128, -1)[..., : data.shape[-1]]
    return data.view(torch.float8_e4m3fn).float() * scales


def verify(label: str, work: Work, found: dict[int, list[Any]], expected: list[list[Any]]) -> None:
    errors = [
        (_values(tensor).reshape(right.shape) - right).norm() / right.norm()
        for rank, rights in enumerate(expected)
        for tensor, right in zip(found[rank], rights, strict=True)
    ]
    if not (error := torch.stack(errors).max()) <= work.tolerance:
        raise AssertionError(f"{label}: the result is wrong by {error:.2g} of its norm")


class _Timer:
    """One thread queues each rank's calls in turn, so nothing may wait for the device."""

    def __init__(self, ranks: OneGpu, step: Step, calls: int) -> None:
        self._ranks, self._step, self._calls = ranks, step, calls
        self._gate = torch.zeros(1, device="cuda")
        # Capturing loads the kernels, which in an eager call would wait for a rank that waits.
        self._captured: dict[int, list[Any]] = {}
        self._graphs = ranks.capture(lambda rank: self._captured.update({rank: step(rank)}), calls)
        self._eager: dict[int, list[Any]] = {}
        #: By rank: the results of the latest timing.
        self.latest = self._captured

    def replayed(self) -> float:
        self._spoil(self._captured)
        return self._ranks.replay(self._graphs) / self._calls

    def eager(self) -> float:
        """The last rank's calls run as it makes them. The others' are waiting behind a gate."""
        ranks, (start, end) = self._ranks, (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._spoil(self._eager)
        torch.cuda.synchronize()
        for rank, stream in enumerate(ranks.streams):
            with torch.cuda.stream(stream):
                uc.all_reduce(self._gate, out=self._gate, group=ranks.groups[rank])
                start.record()
                for _ in range(self._calls):
                    self._eager[rank] = self._step(rank)
        for other in ranks.streams[:-1]:
            stream.wait_stream(other)
        end.record(stream)
        end.synchronize()
        ranks.check()
        return float(start.elapsed_time(end)) * 1000 / self._calls

    def _spoil(self, results: dict[int, list[Any]]) -> None:
        self.latest = results
        for tensor in (tensor for own in results.values() for tensor in own):
            (tensor.scales if isinstance(tensor, uc.FP8) else tensor).fill_(torch.nan)


def report(figures: Sequence[Figure], most: int | None = None) -> None:
    for figure in sorted(figures, key=lambda figure: figure.ratio)[:most]:
        print(figure)
    ratios = defaultdict(list)
    for figure in figures:
        direction = "backward" if figure.point.backward else "forward"
        ratios[f"{figure.point.case.name}, {direction}, {figure.mode}"].append(figure.ratio)
    print("\nthe geometric mean and the worst")
    for kind, values in sorted(ratios.items(), key=lambda pair: min(pair[1])):
        print(f"{statistics.geometric_mean(values):.2f} {min(values):.2f} {kind}")


def chosen_points(description: str) -> list[Point]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile)
    if not (chosen := points(parser.parse_args().pattern)):
        parser.error("no label matches the pattern")
    return chosen


if __name__ == "__main__":
    chosen = chosen_points(__doc__)
    print(f"{torch.cuda.get_device_name()}; times are microseconds a call")
    report([*sweep(chosen)])
