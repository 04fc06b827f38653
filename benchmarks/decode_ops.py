"""The ops of a decode step, each beside its peer or its unfused form."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import all_reduce_sglang
import helix_trtllm
import torch

import unicomm as uc
from unicomm._tools.bench.gpu import measure_all_reduce
from unicomm._tools.bench.gpu_libraries import PeerLibraries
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


def rmsnorm() -> None:
    ratios: dict[str | None, list[float]] = {None: [], "fp8_pow2": []}
    for size in SIZES:
        with OneGpu(size) as ranks:
            peers = PeerLibraries(size, ranks.blocks)
            for quant, tokens in itertools.product(ratios, (1, 4, 16, 64, 128)):
                ours, theirs = _rmsnorm(ranks, peers, tokens, quant)
                ratios[quant].append(theirs / ours)
                case = f"W={size} {tokens:3} x 4096, quant={quant}"
                print(f"{case}: unicomm {ours:.2f}, TensorRT-LLM {theirs:.2f}")
    for quant, values in ratios.items():
        print(f"quant={quant}: {summary(values)}")


def rmsnorm_unfused() -> None:
    for size in SIZES:
        with OneGpu(size) as ranks:
            for tokens in (16, 64, 256, 2048):
                fused, unfused = _beside_unfused(ranks, tokens)
                print(f"W={size} {tokens:4} x 7168: fused {fused:.1f}, unfused {unfused:.1f}")


def rmsnorm_backward() -> None:
    """On one rank, as the all-reduce is the same in both forms."""
    with OneGpu(1) as alone:
        x, residual, *grads = (randoms(alone, 8192, 4096)[0] for _ in range(4))
        leaves = [tensor.requires_grad_() for tensor in (x, residual, randoms(alone, 4096)[0])]
        h = uc.all_reduce(x, group=alone.groups[0]) + residual
        forms = {
            "fused": uc.all_reduce_rmsnorm(*leaves, group=alone.groups[0]),
            "unfused": (torch.nn.functional.rms_norm(h, [4096], leaves[2], 1e-6), h),
        }
        found = []
        for name, results in forms.items():
            found.append(torch.autograd.grad(results, leaves, grads, retain_graph=True)[0])
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            before, start = torch.cuda.memory_allocated(), time.perf_counter()
            for _ in range(20):
                torch.autograd.grad(results, leaves, grads, retain_graph=True)
            torch.cuda.synchronize()
            microseconds = (time.perf_counter() - start) / 20 * 1e6
            mebibytes = (torch.cuda.max_memory_allocated() - before) >> 20
            print(f"8192 x 4096, {name}: {microseconds:.0f}, {mebibytes} MiB")
        torch.testing.assert_close(*found, rtol=0.05, atol=0.1)


def _beside_unfused(ranks: OneGpu, tokens: int) -> tuple[float, float]:
    x, residual = (randoms(ranks, tokens, 7168) for _ in range(2))
    weight, total = randoms(ranks, 7168)[0], sum(part.float() for part in x)
    norm, calls = torch.nn.functional.rms_norm, 20 if tokens < 1000 else 3
    expected = [norm(total + r, [7168], weight.float(), 1e-6) for r in residual]

    def fused(r: int) -> Any:
        return uc.all_reduce_rmsnorm(x[r], residual[r], weight, group=ranks.groups[r])[0]

    def unfused(r: int) -> Any:
        return norm(uc.all_reduce(x[r], group=ranks.groups[r]) + residual[r], [7168], weight, 1e-6)

    norm(x[0] + x[0], [7168], weight, 1e-6)  # loading these would wait for a rank that waits
    return timed(ranks, fused, expected, 0.01, calls), timed(ranks, unfused, expected, 0.05, calls)


def _rmsnorm(
    ranks: OneGpu, peers: PeerLibraries, tokens: int, quant: str | None
) -> tuple[float, float]:
    x, residual, normed, h = (randoms(ranks, tokens, 4096) for _ in range(4))
    weight, total = randoms(ranks, 4096), sum(part.float() for part in x)
    expected = [
        torch.nn.functional.rms_norm(total + r, [4096], w.float(), 1e-6)
        for r, w in zip(residual, weight, strict=True)
    ]

    def ours(r: int) -> Any:
        group = ranks.groups[r]
        return uc.all_reduce_rmsnorm(x[r], residual[r], weight[r], quant=quant, group=group)[0]

    if not quant:
        forms = peers.trtllm(x, normed, list(zip(residual, weight, h, strict=True)))
        theirs = min(timed(ranks, form, expected, 0.05) for form in forms)
        return timed(ranks, ours, expected, 0.01), theirs
    data = [torch.empty_like(part, dtype=torch.uint8) for part in x]
    # TensorRT-LLM packs the exponents of four blocks, with the tokens next to each other.
    exponents = [part.new_empty(4096 // 512, tokens, 4) for part in data]
    forms = peers.trtllm(x, data, list(zip(residual, weight, h, exponents, strict=True)))

    def their_scales(rank: int) -> Any:
        return torch.exp2(exponents[rank].transpose(0, 1).flatten(1) - 127.0)

    latest: dict[int, Any] = {}

    def ours_kept(rank: int) -> Any:
        latest[rank] = ours(rank)
        return latest[rank].data

    theirs = min(_timed_fp8(ranks, form, their_scales, expected) for form in forms)
    return _timed_fp8(ranks, ours_kept, lambda rank: latest[rank].scales, expected), theirs


def _timed_fp8(
    ranks: OneGpu, call: Callable[[int], Any], scales: Callable[[int], Any], expected: list[Any]
) -> float:
    """Like `timed`, for a call that returns E4M3 bytes."""
    data: dict[int, Any] = {}
    microseconds = ranks.microseconds(
        lambda rank: data.update({rank: call(rank)}),
        lambda: [each.fill_(0x7F) for each in data.values()],
    )
    for rank, each in data.items():
        values = each.view(torch.float8_e4m3fn).float() * scales(rank).repeat_interleave(128, 1)
        torch.testing.assert_close(values, expected[rank], rtol=0.1, atol=0.05)
    return microseconds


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
