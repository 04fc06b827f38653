"""MoE dispatch and combine beside the time to move their bytes at the card's copy rate."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from decode_ops import randoms, timed

import unicomm as uc
from unicomm._ops.moe.routes_direct import DirectRoutes
from unicomm._tools.one_gpu import OneGpu
from unicomm_cuda._kernels import CudaKernels
from unicomm_torch._framework import Torch

RANKS, HIDDEN, TOP_K, EXPERTS = 8, 7168, 8, 256


def main() -> None:
    with OneGpu(1) as alone:
        x = torch.randn(1 << 28, device="cuda")
        out = torch.empty_like(x)
        # A kernel, as a graph's copy node is a sixth slower.
        rate = 2 * x.nbytes / timed(alone, lambda rank: torch.neg(x, out=out), [-x], 0, 5)
        print(f"copy rate {rate / 1e6:.2f} TB/s, read plus written")
        for layout in ("expert", "rank"):  # loads torch's kernels while no rank spins
            measure(alone, 8, layout, None)
    with OneGpu(RANKS) as ranks:
        for layout in ("expert", "rank"):
            for tokens, limit in ((4096, None), (128, 128)):
                nbytes, times = measure(ranks, tokens, layout, limit)
                cells = (f"{name} {t:.0f} ({nbytes / rate / t:.0%})" for name, t in times.items())
                print(f"{layout}, {tokens} tokens: limit {nbytes / rate:.0f}, {', '.join(cells)}")


def measure(
    ranks: OneGpu, tokens: int, layout: str, limit: int | None
) -> tuple[int, dict[str, float]]:
    """The bytes of all ranks' tokens and rows, and the times."""
    groups, local = ranks.groups, EXPERTS // ranks.size
    x, calls = randoms(ranks, tokens, HIDDEN), 20 if limit else 3
    ids = [torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K).indices for _ in groups]
    weights = [torch.rand(tokens, TOP_K, device="cuda") for _ in groups]
    all_x, all_ids, rows = torch.cat(x), torch.cat(ids), []
    for rank in range(ranks.size):
        here = all_ids // local == rank
        by_expert = here.nonzero()[all_ids[here].argsort(stable=True), 0]
        rows.append(all_x[by_expert if layout == "expert" else here.any(1)])
    if layout == "expert":
        factors = [w.sum(1) for w in weights]
    else:
        factors = [torch.nn.functional.one_hot(i // local).amax(1).sum(1) for i in ids]
    combined = [t.float() * factor[:, None] for t, factor in zip(x, factors, strict=True)]

    def dispatch(r: int) -> uc.Dispatched:
        return uc.moe_dispatch(
            x[r], ids[r], weights[r], EXPERTS, layout, None, limit, group=groups[r]
        )

    def combine(y: list[Any], r: int) -> Any:
        scale = sent[r].topk_weights if layout == "expert" else None
        return uc.moe_combine(y[r], sent[r].handle, weights=scale)

    sent = ranks.each(dispatch)
    with _remembering_counts():
        times = {"dispatch": timed(ranks, lambda r: dispatch(r).x[: len(rows[r])], rows, 0, calls)}
    plain = [d.x for d in sent]
    room = plain[0].new_empty(max(map(len, plain)), HIDDEN)
    shared = ranks.each(lambda r: uc.shared_like(room, group=groups[r])[: len(plain[r])])
    for target, y in zip(shared, plain, strict=True):
        target.copy_(y)
    for name, y in (("combine", plain), ("combine from shared tensors", shared)):
        times[name] = timed(ranks, functools.partial(combine, y), combined, 0.01, calls)
    return all_x.nbytes + sum(part.nbytes for part in rows), times


@contextlib.contextmanager
def _remembering_counts() -> Iterator[None]:
    """Lets a graph capture a dispatch without max_tokens: all its kernels, but not its host waits.

    Eight ranks' Python in one process would otherwise be all that is measured.
    """
    read, from_ints, known = DirectRoutes._read, Torch.from_ints, {}

    def remembered(key: Any, compute: Any) -> Any:
        if not torch.cuda.is_current_stream_capturing():
            known[key] = compute()
        return known[key]

    def patched_read(routes: Any, counts: Any) -> Any:
        key = routes.call.rank, hasattr(routes, "_sizes")
        return remembered(key, lambda: read(routes, counts))

    def patched_from_ints(framework: Any, values: Any, device: Any) -> Any:
        key = torch.cuda.current_stream(), *values
        return remembered(key, lambda: from_ints(framework, values, device))

    with (
        mock.patch.object(DirectRoutes, "_read", patched_read),
        mock.patch.object(Torch, "from_ints", patched_from_ints),
        mock.patch.object(CudaKernels, "synchronize", _synchronize_unless_capturing),
    ):
        yield


def _synchronize_unless_capturing(kernels: Any) -> None:
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()
