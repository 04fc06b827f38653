"""bfloat16 all-reduce among ranks that share one GPU, beside vLLM's and TensorRT-LLM's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import unicomm as uc

from ..one_gpu import OneGpu
from ..terminal import note
from .gpu_libraries import PeerLibraries, Unavailable
from .report import size_text

Call = Callable[[int], Any]


def measure_all_reduce(size: int, sizes: Sequence[int]) -> dict[str, Any]:
    with OneGpu(size) as ranks:
        missing = {}
        peers: PeerLibraries | None
        try:
            if any(nbytes & (nbytes - 1) or nbytes < 4096 for nbytes in (*sizes, 4096 * size)):
                raise Unavailable("they need sizes from 4 KiB and ranks that are powers of two")
            peers = PeerLibraries(size, ranks.blocks)
        except Unavailable as reason:
            peers, missing["vLLM and TensorRT-LLM"] = None, str(reason)
        cases = []
        for nbytes in sizes:
            note(f"all_reduce {size_text(nbytes)}")
            cases += _cases(ranks, peers, nbytes)
    return {
        "machine": f"one {torch.cuda.get_device_name()}",
        "dtype": "bfloat16",
        "tensors": f"torch {torch.__version__}",
        "libraries": {
            "unicomm": uc.__version__,
            **({"flashinfer": peers.version} if peers else {}),
        },
        "missing": missing,
        "cases": cases,
    }


def _cases(ranks: OneGpu, peers: PeerLibraries | None, nbytes: int) -> list[dict[str, Any]]:
    size, groups = ranks.size, ranks.groups
    inputs = [torch.randn(-(-nbytes // 2), device="cuda").bfloat16() for _ in range(size)]
    outputs = [torch.empty_like(x) for x in inputs]
    shared = ranks.each(lambda r: uc.shared_like(inputs[r], group=groups[r]).copy_(inputs[r]))
    expected = functools.reduce(torch.add, (x.float() for x in inputs)).bfloat16()

    def timing(call: Call, tolerance: float = 0) -> dict[str, Any]:
        time = ranks.microseconds(call, lambda: [out.fill_(torch.nan) for out in outputs])
        return {
            "microseconds": time,
            "bus_gb_per_s": 2 * nbytes * (size - 1) / size / time / 1e3,
            "verified": all(
                torch.allclose(out, expected, rtol=tolerance, atol=tolerance) for out in outputs
            ),
        }

    def ours(sources: list[Any]) -> Call:
        return lambda r: uc.all_reduce(sources[r], out=outputs[r], group=groups[r])

    ordinary, from_shared = {"unicomm": timing(ours(inputs))}, {"unicomm": timing(ours(shared))}
    if peers:
        rounding = 2**-7  # they add in other orders
        from_shared["vLLM"] = timing(peers.vllm(shared, outputs), rounding)
        forms = [timing(call, rounding) for call in peers.trtllm(inputs, outputs)]
        best = min(forms, key=lambda form: form["microseconds"])
        ordinary["TensorRT-LLM"] = from_shared["TensorRT-LLM"] = best
    common = {"case": size_text(nbytes), "bytes": nbytes, "peak_bytes": None, "declined": {}}
    return [
        {"op": "all_reduce from shared tensors", "timings": from_shared, **common},
        {"op": "all_reduce", "timings": ordinary, **common},
    ]
