"""The fused matmuls beside the bare GEMM: host time of an eager call, and FP8 operands."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from decode_ops import randoms, timed

import unicomm as uc
from unicomm._tools.one_gpu import OneGpu

_BATCH = 50  # which leaves the launch queue far from full


def host_time() -> None:
    with OneGpu(2) as ranks:
        assert ranks.blocks
        for shape, biased in (((16, 256), False), ((16, 2, 256), True)):
            _host_times(ranks, shape, biased)


def _host_times(ranks: OneGpu, shape: tuple[int, ...], biased: bool) -> None:
    x, weights = randoms(ranks, *shape), randoms(ranks, 256, 256)
    bias = randoms(ranks, 256)[0] if biased else None
    weight = torch.nn.Parameter(weights[0] / 16, requires_grad=False)
    bare = [partial(torch.nn.functional.linear, a, weight, bias) for a in x]
    results = {
        uc.all_gather_matmul: [torch.cat([call() for call in bare])] * 2,
        uc.matmul_reduce_scatter: torch.nn.functional.linear(x[0] + x[1], weight, bias).chunk(2),
    }
    _load_kernels(ranks, x, weight, weights[1][0])
    floor = _microseconds(ranks, bare, [call() for call in bare])
    for op, expected in results.items():
        calls = [
            partial(op, a, weight, bias=bias, trans_b=True, group=group)
            for a, group in zip(x, ranks.groups, strict=True)
        ]
        fused = _microseconds(ranks, calls, expected)
        case = f"{op.__name__} {list(shape)}{', bias' * biased}"
        print(f"{case}: {fused:.1f}, bare {floor:.1f}, above it {fused - floor:.1f}")


def _load_kernels(ranks: OneGpu, x: list[Any], weight: Any, bias: Any) -> None:
    """Loading one, or making cuBLAS's workspace, would wait for a rank that is spinning."""
    for op in (uc.all_gather, uc.reduce_scatter):
        ranks.each(lambda rank, op=op: op(x[rank], group=ranks.groups[rank]))
    for stream in ranks.streams:
        with torch.cuda.stream(stream):
            for a in (x[0], torch.cat(x)):
                torch.addmm(bias, a.flatten(0, -2), weight.t())
                torch.mm(a.flatten(0, -2), weight.t()).add_(bias)
    torch.cuda.synchronize()


def _microseconds(ranks: OneGpu, calls: list[Callable[[], Any]], expected: Any) -> float:
    """One thread queues each rank's batch in turn, so nothing may wait for the device."""
    times, results = [], {}
    for _ in range(15):
        for rank, call in enumerate(calls):
            with torch.cuda.stream(ranks.streams[rank]):
                start = time.perf_counter()
                for _ in range(_BATCH):
                    results[rank] = call()
                times.append((time.perf_counter() - start) * 1e6 / _BATCH)
        torch.cuda.synchronize()
        ranks.check()
    for rank, result in results.items():
        torch.testing.assert_close(result, expected[rank], rtol=0.05, atol=0.1)
    return statistics.median(times)


def fp8() -> None:
    """On one rank, so that the GEMM is all but the whole time."""
    with OneGpu(1) as alone:
        a, b = (randoms(alone, rows, 8192)[0] / 8 for rows in (4096, 7168))
        quantized = uc.fp8_quantize(a), uc.fp8_quantize(b)
        left, right = map(uc.fp8_dequantize, quantized)
        fused = partial(uc.all_gather_matmul, trans_b=True, group=alone.groups[0])
        expected, plain = [left @ right.T], (left.bfloat16(), right.bfloat16())
        calls = {
            "FP8 beside bfloat16": lambda rank: fused(quantized[0], plain[1]),
            "FP8": lambda rank: fused(*quantized),
            "FP8 with a float32 result": lambda rank: fused(*quantized, out_dtype="float32"),
            "bfloat16": lambda rank: fused(*plain),
        }
        for name, call in calls.items():
            print(f"4096 x 8192 x 7168, {name}: {timed(alone, call, expected, 0.05, 3):.0f}")

        tiles = uc.FP8(quantized[1].data, quantized[1].scales[::128].contiguous())
        by_block = uc.FP8(tiles.data, tiles.scales.repeat_interleave(128, 0))
        expected = [left @ uc.fp8_dequantize(by_block).T]
        codes = [q.data.view(torch.float8_e4m3fn) for q in quantized]
        scales = quantized[0].scales.t().contiguous().t(), tiles.scales.t()
        calls = {
            "FP8 with tiles": lambda rank: fused(quantized[0], tiles),
            "torch's own": lambda rank: torch._scaled_mm(
                codes[0], codes[1].t(), *scales, out_dtype=torch.bfloat16
            ),
        }
        for name, call in calls.items():
            print(f"4096 x 8192 x 7168, {name}: {timed(alone, call, expected, 0.05, 3):.0f}")
