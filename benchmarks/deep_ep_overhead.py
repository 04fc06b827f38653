"""What `deep_ep` adds to the ops in a CUDA graph: a decode dispatch and combine, both ways."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from cuda.bindings import driver as cu
from decode_ops import timed
from moe_work import DEEPSEEK, Work

import deep_ep
import unicomm as uc
from unicomm._tools.one_gpu import OneGpu
from unicomm_cuda._launch import FittedLaunch

_RANKS, _CALLS = 8, 20

Layer = Callable[[int], Any]


def main() -> None:
    with OneGpu(_RANKS) as ranks:
        for tokens in (1, 8, 64):
            cases = _cases(Work(ranks, tokens))
            for name, (layers, expected) in cases.items():
                ops, ours = (_time(ranks, layer, expected) for layer in layers)
                print(
                    f"W={_RANKS} {tokens:2} tokens, {name}: ops {ops:.1f}, deep_ep {ours:.1f}, "
                    f"{ours / ops - 1:+.0%}"
                )
        for name, (layers, _) in cases.items():
            ops, ours = (_launches(ranks, layer) for layer in layers)
            print(f"{name}: ops {ops} launches, deep_ep {ours}")


def _cases(work: Work) -> dict[str, tuple[tuple[Layer, Layer], Any]]:
    """By name: the layer on the ops and on `deep_ep`, and each rank's result."""
    groups, tokens = work.ranks.groups, work.tokens
    buffers = [deep_ep.Buffer(group) for group in groups]
    elastic = [deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=tokens) for group in groups]
    # With no experts to dequantise them, the rows of an FP8 dispatch cannot be combined.
    plain_rows = _warm_up(work.ranks, lambda rank: work.dispatch(rank, "padded").x)

    def low_latency(use_fp8: bool) -> tuple[Layer, Layer]:
        def ops(rank: int) -> Any:
            sent = work.dispatch(rank, "padded", quant="fp8" if use_fp8 else None)
            y = plain_rows[rank] if use_fp8 else sent.x
            return uc.moe_combine(y, sent.handle, weights=sent.topk_weights)

        def ours(rank: int) -> Any:
            buffer, ids = buffers[rank], work.ids[rank]
            rows, _, handle, _, _ = buffer.low_latency_dispatch(
                work.x[rank], ids, tokens, DEEPSEEK.experts, use_fp8=use_fp8
            )
            y = plain_rows[rank] if use_fp8 else rows
            return buffer.low_latency_combine(y, ids, work.weights[rank], handle)[0]

        return ops, ours

    def ops_by_rank(rank: int) -> Any:
        sent = work.dispatch(rank, "rank")
        return uc.moe_combine(sent.x, sent.handle)

    def ours_by_rank(rank: int) -> Any:
        tensors = work.x[rank], work.ids[rank], work.weights[rank]
        rows, _, _, handle, _ = elastic[rank].dispatch(
            *tensors, num_experts=DEEPSEEK.experts, do_cpu_sync=False
        )
        return elastic[rank].combine(rows, handle)[0]

    return {
        "low latency": (low_latency(False), work.combined("padded", weighted=True)),
        "low latency, FP8": (low_latency(True), work.combined("padded", weighted=True)),
        "ElasticBuffer": ((ops_by_rank, ours_by_rank), work.combined("rank")),
    }


def _time(ranks: OneGpu, layer: Layer, expected: Any) -> float:
    _warm_up(ranks, layer)
    return timed(ranks, layer, expected, 0.01, _CALLS)


def _warm_up(ranks: OneGpu, layer: Layer) -> list[Any]:
    """Loading a kernel waits for the device, so no rank may be spinning when torch loads one."""
    launch = FittedLaunch.__call__

    def launch_and_wait(*args: Any) -> None:
        launch(*args)
        torch.cuda.current_stream().synchronize()

    with mock.patch.object(FittedLaunch, "__call__", launch_and_wait):
        return ranks.each(layer)


def _launches(ranks: OneGpu, layer: Layer) -> int:
    for rank, stream in enumerate(ranks.streams):  # all ranks must make the calls
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.stream(stream):
            graph.capture_begin()
            layer(rank)
            graph.capture_end()
    return int(cu.cuGraphGetNodes(cu.CUgraph(graph.raw_cuda_graph()))[-1])


if __name__ == "__main__":
    main()
