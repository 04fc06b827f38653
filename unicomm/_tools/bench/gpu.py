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
    size: int, sizes: Sequence[int], more: Mapping[str, Forms] | None = None, width: int = 0
) -> dict[str, Any]:
    """With `width`, the sizes are whole rows of so many elements."""
    with OneGpu(size) as ranks:
        missing, powers = {}, [4096 * size, *(() if width else sizes)]
        peers: PeerLibraries | None
        try:
            if any(nbytes & (nbytes - 1) or nbytes < 4096 for nbytes in powers):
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
            cases.append(_case(ranks, others, nbytes, width))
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

    def __init__(self, ranks: OneGpu, nbytes: int, width: int = 0) -> None:
        self._ranks, self._nbytes = ranks, nbytes
        shape = (nbytes // 2 // width, width) if width else (-(-nbytes // 2),)
        self._sources = [torch.randn(shape, device="cuda").bfloat16() for _ in ranks.groups]
        self.inputs = [-x for x in self._sources]
        self.outputs = [*map(torch.empty_like, self.inputs)]
        self.total = functools.reduce(torch.add, (x.float() for x in self.inputs)).bfloat16()
        #: The calls that were seen to leave their result in the input.
        self.in_place: set[Call] = set()
        self._writing = ranks.microseconds(self._write, self._spoil, _CALLS)

    def ours(self, rank: int) -> Any:
        group = self._ranks.groups[rank]
        return uc.all_reduce(self.inputs[rank], out=self.outputs[rank], group=group)

    def ours_in_place(self, rank: int) -> Any:
        return uc.all_reduce(x := self.inputs[rank], out=x, group=self._ranks.groups[rank])

    def timing(
        self, call: Call, tolerance: float = 0, expected: Sequence[Any] = ()
    ) -> dict[str, Any]:
        """`expected` is each rank's result, if that is not the sum."""
        results, size = {}, self._ranks.size
        expected = expected or [self.total] * size

        def write_and_reduce(rank: int) -> None:
            self._write(rank)
            results[rank] = call(rank)

        time = self._ranks.microseconds(write_and_reduce, self._spoil, _CALLS) - self._writing
        if results[0] is self.inputs[0]:
            self.in_place.add(call)
        return {
            "microseconds": time,
            "bus_gb_per_s": 2 * self._nbytes * (size - 1) / size / time / 1e3,
            "verified": all(
                torch.allclose(result, expected[rank], rtol=tolerance, atol=tolerance)
                for rank, result in results.items()
            ),
        }

    def _write(self, rank: int) -> None:
        torch.neg(self._sources[rank], out=self.inputs[rank])

    def _spoil(self) -> None:
        for tensor in (*self.inputs, *self.outputs):
            tensor.fill_(torch.nan)


def _case(ranks: OneGpu, others: Mapping[str, Forms], nbytes: int, width: int) -> dict[str, Any]:
    """Ours works in place if the fastest form of any peer does."""
    work, best = FreshInputs(ranks, nbytes, width), {}
    for name, forms in others.items():
        calls = forms(ranks.blocks, work.inputs, work.outputs)
        best[name] = min(((work.timing(call, _ROUNDING), call) for call in calls), key=_precedence)
    in_place = bool(best) and min(best.values(), key=_precedence)[1] in work.in_place
    timings = {"unicomm": work.timing(work.ours_in_place if in_place else work.ours)}
    timings |= {name: timing for name, (timing, _) in best.items()}
    common = {"case": size_text(nbytes), "bytes": nbytes, "peak_bytes": None, "declined": {}}
    return {"op": "all_reduce", "timings": timings, **common}


def _precedence(form: tuple[dict[str, Any], Call]) -> tuple[bool, float]:
    """A wrong form wins over any right one, so that the report shows it."""
    return form[0]["verified"], form[0]["microseconds"]
