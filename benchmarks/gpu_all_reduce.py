"""bfloat16 all-reduce on one GPU beside vLLM's and TensorRT-LLM's kernels. See docs/benchmarks.md."""

from __future__ import annotations

import os
import statistics
from typing import Any

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import torch
from gpu_peers import Call, Peers

import unicomm as uc
from unicomm._one_gpu import OneGpu

KIB = 1024


def measure(ranks: OneGpu, nbytes: int) -> dict[str, float]:
    size, groups = ranks.size, ranks.groups
    inputs = [torch.randn(nbytes // 2, device="cuda").bfloat16() for _ in range(size)]
    outputs = [torch.empty_like(x) for x in inputs]
    shared = ranks.each(lambda rank: uc.shared_like(inputs[rank], group=groups[rank]))
    for target, x in zip(shared, inputs, strict=True):
        target.copy_(x)
    expected = sum(x.float() for x in inputs).bfloat16()

    def time(call: Call, exact: bool = False) -> float:
        result = ranks.microseconds(call, lambda: [out.fill_(torch.nan) for out in outputs])
        for out in outputs:  # the peers add in another order
            torch.testing.assert_close(out, expected, rtol=0, atol=0 if exact else 0.07)
        return result

    def ours(sources: list[Any]) -> Call:
        return lambda rank: uc.all_reduce(sources[rank], out=outputs[rank], group=groups[rank])

    peers = Peers(size, groups[0]._planner.connections["cuda"][0].blocks)
    forms = [(False, overlap) for overlap in (0, 1, 2) if nbytes <= 64 * KIB]
    forms += [(False, overlap) for overlap in (0, 1) if nbytes == 1024 * KIB]
    forms += [(True, overlap) for overlap in (0, 1) if nbytes >= 1024 * KIB]
    return {
        "unicomm, shared": time(ours(shared), exact=True),
        "vLLM, shared": time(peers.vllm(shared, outputs)),
        "unicomm": time(ours(inputs), exact=True),
        "TensorRT-LLM": min(time(peers.trtllm(inputs, outputs, *form)) for form in forms),
    }


def main() -> None:
    print(torch.cuda.get_device_name(), "- microseconds a call")
    shared, ordinary = [], []
    for size in (2, 4, 8):
        with OneGpu(size) as ranks:
            for nbytes in (4 * KIB, 64 * KIB, 1024 * KIB, 16384 * KIB):
                times = measure(ranks, nbytes)
                best = min(times["vLLM, shared"], times["TensorRT-LLM"])
                shared.append(best / times["unicomm, shared"])
                ordinary.append(times["TensorRT-LLM"] / times["unicomm"])
                cells = "  ".join(f"{name} {value:6.2f}" for name, value in times.items())
                print(f"W={size} {nbytes // KIB:5} KiB  {cells}", flush=True)
    for name, ratios in (("shared inputs", shared), ("ordinary tensors", ordinary)):
        mean = statistics.geometric_mean(ratios)
        print(
            f"{name}: {mean:.2f}x the faster peer on the geometric mean, {min(ratios):.2f}x at worst"
        )


if __name__ == "__main__":
    main()
