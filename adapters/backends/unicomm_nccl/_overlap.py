"""Transfers that hide behind a GEMM: a ring of sends on a side stream, one for each rank's rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from nccl.bindings import nccl

from _unicomm_shared.gpu.driver import copy
from _unicomm_shared.gpu.overlap import ring
from _unicomm_shared.gpu.streams import Mark
from unicomm.plugin import Call, Runner

from ._communicator import Communicator, group_of

_BYTE = int(nccl.DataType.Uint8)


def gather_ahead(call: Call, communicator: Communicator) -> Runner:
    rows, nbytes, ranks = call.inputs[0].shape[0], call.inputs[0].nbytes, ring(call)
    stream, side = communicator.stream_getter(call), communicator.side_stream

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        shard, gathered = map(call.framework.pointer, (inputs[0], outputs[0]))
        multiply, main = inputs[1], stream()
        with communicator.gpu:
            Mark(main).hold(side)
            copy(gathered + call.rank * nbytes, shard, nbytes, main)
            for step, peer in enumerate(ranks):
                if step:
                    target = gathered + peer * nbytes
                    _shift(communicator, shard, ranks[-step], target, peer, nbytes, side)
                    Mark(side).hold(main)
                multiply(slice(peer * rows, (peer + 1) * rows))

    return run


def scatter_behind(call: Call, communicator: Communicator) -> Runner:
    (share,), framework, ranks = call.outputs, call.framework, ring(call)
    rows, nbytes, kernels = share.shape[0], share.nbytes, call.kernels
    stream, side = communicator.stream_getter(call), communicator.side_stream

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        parts = framework.empty(share.like((call.size, *share.shape)))
        product, stack = map(framework.pointer, (inputs[0], parts))
        multiply, main = inputs[1], stream()
        with communicator.gpu:
            for step, peer in reversed(list(enumerate(ranks))):
                multiply(slice(peer * rows, (peer + 1) * rows))
                piece, sender = product + peer * nbytes, ranks[-step]
                if step:
                    Mark(main).hold(side)
                    _shift(communicator, piece, peer, stack + sender * nbytes, sender, nbytes, side)
                else:
                    copy(stack + peer * nbytes, piece, nbytes, main)
            Mark(side).hold(main)
        kernels.reduce(parts, "sum", outputs[0])

    return run


def _shift(
    communicator: Communicator,
    source: int,
    to: int,
    target: int,
    sender: int,
    nbytes: int,
    stream: int,
) -> None:
    send = partial(nccl.send, source, nbytes, _BYTE, to, communicator.comm, stream)
    recv = partial(nccl.recv, target, nbytes, _BYTE, sender, communicator.comm, stream)
    communicator.queue(group_of([send, recv]), stream, results=[(target, nbytes)])
