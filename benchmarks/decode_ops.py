"""The ops of a decode step, each beside its peer or its unfused form."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import all_reduce_sglang
import helix_trtllm
import torch

import unicomm as uc
from unicomm._tools.bench.gpu import measure_all_reduce
from unicomm._tools.one_gpu import OneGpu

SIZES = (2, 4, 8)


def randoms(ranks: OneGpu, *shape: int) -> list[Any]:
    return [torch.randn(shape, device="cuda").bfloat16() for _ in range(ranks.size)]


def timed(
    ranks: OneGpu, call: Callable[[int], Any], expected: Any, tolerance: float, calls: int = 200
) -> float:
    """Times a call that returns its result, which must match the rank's `expected` one."""
    results: dict[int, Any] = {}
    microseconds = ranks.microseconds(
        lambda rank: results.update({rank: call(rank)}),
        lambda: [result.fill_(torch.nan) for result in results.values()],
        calls,
    )
    for rank, result in results.items():
        torch.testing.assert_close(
            result, expected[rank].to(result.dtype), rtol=tolerance, atol=tolerance
        )
    return microseconds


def all_reduce() -> None:
    ratios: dict[str, list[float]] = {"vLLM and TensorRT-LLM": [], "all three": []}
    for size in SIZES:
        sizes = [4 << 10, 64 << 10, 1 << 20, 16 << 20]
        results = measure_all_reduce(size, sizes, {"SGLang": all_reduce_sglang.forms})
        if results["missing"]:
            raise SystemExit(str(results["missing"]))
        for case in results["cases"]:
            times = {name: timing["microseconds"] for name, timing in case["timings"].items()}
            if not all(timing["verified"] for timing in case["timings"].values()):
                raise SystemExit(f"a wrong result: {case}")
            cells = ", ".join(f"{name} {value:.2f}" for name, value in times.items())
            print(f"W={size} {case['case']:>6}: {cells}")
            ours = times.pop("unicomm")
            ratios["all three"].append(min(times.values()) / ours)
            ratios["vLLM and TensorRT-LLM"].append(min(times["vLLM"], times["TensorRT-LLM"]) / ours)
    for peers, values in ratios.items():
        print(f"beside the fastest of {peers}: {summary(values)}")


def summary(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x, and {min(ratios):.2f}x at worst"


def helix() -> None:
    for size in SIZES:
        with OneGpu(size) as ranks:
            for requests in (1, 8, 32):
                times = ", ".join(f"{k} {v:.2f}" for k, v in _helix(ranks, requests).items())
                print(f"W={size} {requests:3} requests x {64 // size} heads x 128: {times}")


def _helix(ranks: OneGpu, requests: int) -> dict[str, float]:
    size, groups = ranks.size, ranks.groups
    partial = randoms(ranks, requests, 64 // size, size, 128)
    stats = [torch.rand(*partial[0].shape[:-1], 2, device="cuda") + 0.5 for _ in groups]
    both = torch.stack(stats)
    weights = torch.softmax(both[..., 0] + both[..., 1].log(), 0)
    expected = (weights[..., None] * torch.stack(partial)).sum(0).unbind(-2)
    torch_adapter = uc._registry.frameworks.framework_of(both)
    kernels = uc._registry.frameworks.kernels_for(torch_adapter, torch_adapter.spec(both).device)

    def then_merged(exchange: Callable[[int], Any]) -> float:
        def call(r: int) -> Any:
            out = partial[r].new_empty(expected[r].shape)
            kernels.merge_attention(*exchange(r), out)
            return out

        return timed(ranks, call, expected, 0.01)

    def fused(r: int) -> Any:
        return uc.helix_merge(partial[r], stats[r], group=groups[r])

    kernels.merge_attention(partial[0], stats[0], partial[0].new_empty(expected[0].shape))
    theirs = (helix_trtllm.all_to_all(ranks.blocks, partial, stats, on) for on in (False, True))
    return {
        "fused": timed(ranks, fused, expected, 0.01),
        "unfused": then_merged(
            lambda r: uc.helix_all_to_all(partial[r], stats[r], group=groups[r])
        ),
        "TensorRT-LLM and the merge": min(map(then_merged, theirs)),
    }


def swap() -> None:
    for size in SIZES:
        with OneGpu(size) as ranks:
            for requests in (2 * size, 32, 128):
                fused, unfused = _swap(ranks, requests)
                print(
                    f"W={size} {requests:3} requests x 128,256: {fused:.2f}, unfused {unfused:.2f}"
                )


def _swap(ranks: OneGpu, requests: int) -> tuple[float, float]:
    size, groups = ranks.size, ranks.groups
    logits = randoms(ranks, requests, 128_256 // size)
    expected = torch.cat(logits, 1).chunk(size)

    def permuted(arrived: Any) -> Any:
        return arrived.view(size, requests // size, -1).transpose(0, 1).flatten(1)

    permuted(logits[0])  # loading its kernel later would wait for the spinning ranks
    return (
        timed(ranks, lambda r: uc.swap_batch_vocab(logits[r], group=groups[r]), expected, 0, 50),
        timed(
            ranks, lambda r: permuted(uc.all_to_all(logits[r], group=groups[r])), expected, 0, 50
        ),
    )


def host_time() -> None:
    """Batches of 100 calls, which leave the launch queue far from full."""
    with OneGpu(2) as ranks:
        x, out, weight = randoms(ranks, 8, 4096), randoms(ranks, 8, 4096), randoms(ranks, 4096)
        partial, stats = randoms(ranks, 8, 2, 128), torch.ones(8, 2, 2, device="cuda")
        calls: dict[str, Callable[[int, uc.Group], Any]] = {
            "all_reduce, out=": lambda r, g: uc.all_reduce(x[r], out=out[r], group=g),
            "all_reduce": lambda r, g: uc.all_reduce(x[r], group=g),
            "all_gather": lambda r, g: uc.all_gather(x[r], group=g),
            "swap_batch_vocab": lambda r, g: uc.swap_batch_vocab(x[r], group=g),
            "helix_merge": lambda r, g: uc.helix_merge(partial[r], stats, group=g),
            "all_reduce_rmsnorm": lambda r, g: uc.all_reduce_rmsnorm(
                x[r], x[r], weight[r], group=g
            ),
        }
        for name, call in calls.items():
            ranks.each(lambda r, call=call: call(r, ranks.groups[r]))
            times = []
            for _ in range(15):
                for rank, group in enumerate(ranks.groups):
                    with torch.cuda.stream(ranks.streams[rank]):
                        start = time.perf_counter()
                        for _ in range(100):
                            call(rank, group)
                        times.append((time.perf_counter() - start) * 1e4)
                ranks.check()
            print(f"{name}: {statistics.median(times):.1f}")
        torch.testing.assert_close(out[0], x[0] + x[1])
