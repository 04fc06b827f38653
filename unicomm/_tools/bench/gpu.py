"""bfloat16 all-reduce among ranks that share one GPU, beside vLLM's and TensorRT-LLM's kernels.

As in a model, a kernel has just written the input, an ordinary tensor. Times are net of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import unicomm as uc

from ..one_gpu import OneGpu
from ..terminal import note, size_text
from .gpu_libraries import Call, PeerLibraries, Unavailable

#: A library's forms, given each rank's SMs, input and output. The fastest one counts.
Forms = Callable[[int, Sequence[Any], Sequence[Any]], list[Call]]

_CALLS = 100
#: The peers add in other orders.
_ROUNDING = 2**-7


def measure_all_reduce(
    size: int, sizes: Sequence[int], more: Mapping[str, Forms] | None = None
) -> dict[str, Any]:
    with OneGpu(size) as ranks:
        missing = {}
        peers: PeerLibraries | None
        try:
            if any(nbytes & (nbytes - 1) or nbytes < 4096 for nbytes in (*sizes, 4096 * size)):
                raise Unavailable("they need sizes from 4 KiB and ranks that are powers of two")
            peers = PeerLibraries(size, ranks.blocks)
        except Unavailable as reason:
            peers, missing["vLLM and TensorRT-LLM"] = None, str(reason)
        cases, others = [], dict(more or {})
        if peers:
            others["vLLM"] = lambda blocks, inputs, outputs: [peers.vllm(inputs, outputs)]
            others["TensorRT-LLM"] = lambda blocks, inputs, outputs: peers.trtllm(inputs, outputs)
        for nbytes in sizes:
            note(f"all_reduce {size_text(nbytes)}")
            cases.append(_case(ranks, others, nbytes))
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


class FreshInputs:
    """Each rank's input, which a kernel writes before every call, and an output."""

    def __init__(self, ranks: OneGpu, nbytes: int) -> None:
        self._ranks, self._nbytes = ranks, nbytes
        self._sources = [
            torch.randn(-(-nbytes // 2), device="cuda").bfloat16() for _ in ranks.groups
        ]
        self.inputs = [-x for x in self._sources]
        self.outputs = [*map(torch.empty_like, self.inputs)]
        self._expected = functools.reduce(torch.add, (x.float() for x in self.inputs)).bfloat16()
        self._writing = ranks.microseconds(self._write, self._spoil, _CALLS)

    def ours(self, rank: int) -> Any:
        group = self._ranks.groups[rank]
        return uc.all_reduce(self.inputs[rank], out=self.outputs[rank], group=group)

    def timing(self, call: Call, tolerance: float = 0) -> dict[str, Any]:
        results, size = {}, self._ranks.size

        def write_and_reduce(rank: int) -> None:
            self._write(rank)
            results[rank] = call(rank)

        time = self._ranks.microseconds(write_and_reduce, self._spoil, _CALLS) - self._writing
        return {
            "microseconds": time,
            "bus_gb_per_s": 2 * self._nbytes * (size - 1) / size / time / 1e3,
            "verified": all(
                torch.allclose(result, self._expected, rtol=tolerance, atol=tolerance)
                for result in results.values()
            ),
        }

    def _write(self, rank: int) -> None:
        torch.neg(self._sources[rank], out=self.inputs[rank])

    def _spoil(self) -> None:
        for tensor in (*self.inputs, *self.outputs):
            tensor.fill_(torch.nan)


def _case(ranks: OneGpu, others: Mapping[str, Forms], nbytes: int) -> dict[str, Any]:
    work = FreshInputs(ranks, nbytes)
    timings = {"unicomm": work.timing(work.ours)}
    for name, forms in others.items():
        calls = forms(ranks.blocks, work.inputs, work.outputs)
        measured = (work.timing(call, _ROUNDING) for call in calls)
        # A wrong form wins over any right one, so that the report shows it.
        timings[name] = min(measured, key=lambda form: (form["verified"], form["microseconds"]))
    common = {"case": size_text(nbytes), "bytes": nbytes, "peak_bytes": None, "declined": {}}
    return {"op": "all_reduce", "timings": timings, **common}
