"""Transfers that hide behind a GEMM: NCCL's own collectives on a side stream, a piece at a time.

A piece is the same run of each rank's rows. NCCL wants those side by side, so they are packed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from nccl.bindings import nccl

from _unicomm_shared.gpu.driver import copy
from _unicomm_shared.gpu.overlap import pieces
from _unicomm_shared.gpu.streams import Mark
from unicomm.plugin import Call, Runner

from ._communicator import Communicator


def gather_ahead(call: Call, communicator: Communicator) -> Runner:
    (share,), framework, rank = call.inputs, call.framework, call.rank
    rows, row_bytes, byte = share.shape[0], share.resized(0, 1).nbytes, int(nccl.DataType.Uint8)
    stream, side = communicator.stream_getter(call), communicator.side_stream
    others = [peer for peer in range(call.size) if peer != rank]
    runs = pieces(call)
    room = share.resized(0, call.size * runs[0][1])

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        scratch = framework.empty(room)
        shard, gathered, packed = map(framework.pointer, (inputs[0], outputs[0], scratch))
        multiply, main, arrivals = inputs[1], stream(), []
        with communicator.gpu:
            Mark(main).hold(side)
            for first, count in runs:
                nbytes = count * row_bytes
                arguments = shard + first * row_bytes, packed, nbytes, byte, communicator.comm, side
                communicator.queue(
                    partial(nccl.all_gather, *arguments),
                    side,
                    results=[(packed, call.size * nbytes)],
                )
                for peer in others:
                    target = gathered + (peer * rows + first) * row_bytes
                    copy(target, packed + peer * nbytes, nbytes, side)
                arrivals.append((Mark(side), first, count))
            copy(gathered + rank * share.nbytes, shard, share.nbytes, main)
            multiply(slice(rank * rows, (rank + 1) * rows))
            for arrival, first, count in arrivals:
                arrival.hold(main)
                for peer in others:
                    multiply(slice(peer * rows + first, peer * rows + first + count))

    return run


def scatter_behind(call: Call, communicator: Communicator) -> Runner:
    (share,), framework = call.outputs, call.framework
    (rows, width), row_bytes = share.shape, share.resized(0, 1).nbytes
    stream, side = communicator.stream_getter(call), communicator.side_stream
    summing = int(nccl.DataType[share.dtype.name.capitalize()]), int(nccl.RedOp.Sum)
    runs = pieces(call)
    room = share.resized(0, call.size * runs[0][1])

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        scratch = framework.empty(room)
        product, out, packed = map(framework.pointer, (inputs[0], outputs[0], scratch))
        multiply, main = inputs[1], stream()
        with communicator.gpu:
            for first, count in runs:
                nbytes = count * row_bytes
                for peer in range(call.size):
                    start = peer * rows + first
                    multiply(slice(start, start + count))
                    Mark(main).hold(side)
                    copy(packed + peer * nbytes, product + start * row_bytes, nbytes, side)
                target = out + first * row_bytes
                arguments = packed, target, count * width, *summing, communicator.comm, side
                communicator.queue(
                    partial(nccl.reduce_scatter, *arguments), side, results=[(target, nbytes)]
                )
            Mark(side).hold(main)

    return run
