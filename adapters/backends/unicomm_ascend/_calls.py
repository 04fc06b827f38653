"""Runners that queue HCCL calls. What only moves goes as bytes, so it can have any dtype."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from unicomm.plugin import Call, DType, Implementation, Region, Runner, Spec

from . import _cann
from ._cann import BYTE
from ._communicator import Communicator
from ._linking import size_class
from ._memory import address

_ALL_TO_ALL = "HcclAlltoAllV"


def _reduction(function: str) -> Callable[[Call, Communicator], Runner]:
    def build(call: Call, communicator: Communicator) -> Runner:
        (out,) = call.outputs
        kind = _cann.REDUCIBLE[out.dtype.name], _cann.REDUCE_OPS[call.params["op"]]
        return _collective(function, call, communicator, out.numel, *kind)

    return build


def _all_gather(call: Call, communicator: Communicator) -> Runner:
    return _collective("HcclAllGather", call, communicator, call.inputs[0].nbytes, BYTE)


def _collective(
    function: str, call: Call, communicator: Communicator, count: int, *more: int
) -> Runner:
    kind = function, *more, size_class(call.inputs[0].nbytes)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        if count:
            x, out = address(call, inputs[0]), address(call, outputs[0])
            with communicator.queueing(call, outputs) as place:
                communicator.launch(kind, function, x, out, count, *more, *place)

    return run


def _broadcast(call: Call, communicator: Communicator) -> Runner:
    nbytes, src = call.inputs[0].nbytes, call.params["src"]
    kind = "HcclBroadcast", src, size_class(nbytes)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        if nbytes:
            x, out = address(call, inputs[0]), address(call, outputs[0])
            with communicator.queueing(call, outputs) as (comm, stream):
                if call.rank == src:
                    _cann.copy(out, x, nbytes, stream)
                communicator.launch(kind, "HcclBroadcast", out, nbytes, BYTE, src, comm, stream)

    return run


def _exchange_bytes(call: Call, communicator: Communicator) -> Runner:
    """HcclAlltoAllV uses all links at once, where HcclBatchSendRecv serves one peer at a time."""
    routes = call.params["routes"]
    sides = [(_Side.of(each.send, call.rank), _Side.of(each.recv, call.rank)) for each in routes]

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        for route, (send, recv) in zip(routes, sides, strict=True):
            source = address(call, inputs[route.source])
            target = address(call, outputs[route.target])
            sent, received = route.send[call.rank], route.recv[call.rank]
            buffers = [source + send.start, target + recv.start]
            if send.is_empty or recv.is_empty:  # HCCL wants two different buffers all the same
                unused = call.framework.empty(Spec((2,), DType("uint8", 1), call.device))
                buffers[0] = address(call, unused) if send.is_empty else buffers[0]
                buffers[1] = address(call, unused) + 1 if recv.is_empty else buffers[1]
            with communicator.queueing(call, [outputs[route.target]]) as (comm, stream):
                _cann.copy(target + received.offset, source + sent.offset, sent.nbytes, stream)
                if call.size > 1:
                    both = *send.arguments(buffers[0]), *recv.arguments(buffers[1])
                    communicator.launch(_ALL_TO_ALL, _ALL_TO_ALL, *both, comm, stream)

    return run


class _Side(NamedTuple):
    """What a rank sends to its peers or receives from them, counted from its first byte."""

    start: int
    is_empty: bool
    counts: Any
    offsets: Any

    @staticmethod
    def of(regions: Sequence[Region], rank: int) -> _Side:
        counts = [0 if peer == rank else region.nbytes for peer, region in enumerate(regions)]
        used = [region.offset if n else None for region, n in zip(regions, counts, strict=True)]
        start = min((offset for offset in used if offset is not None), default=0)
        offsets = [0 if offset is None else offset - start for offset in used]
        array = ctypes.c_uint64 * len(regions)
        return _Side(start, not any(counts), array(*counts), array(*offsets))

    def arguments(self, buffer: int) -> tuple[Any, ...]:
        return buffer, self.counts, self.offsets, BYTE


def _message(call: Call, communicator: Communicator) -> Runner:
    nbytes, peer = (call.inputs or call.outputs)[0].nbytes, call.params["peer"]
    function = "HcclSend" if call.inputs else "HcclRecv"

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        if nbytes:
            buffer = address(call, (outputs or inputs)[0])
            with communicator.queueing(call, outputs) as place:
                communicator.issue(function, buffer, nbytes, BYTE, peer, *place)

    return run


def _declines_reduction(call: Call) -> str | None:
    dtype, op = call.inputs[0].dtype, call.params["op"]
    if dtype.name not in _cann.REDUCIBLE or (op, dtype.name) == ("prod", "bfloat16"):
        return f"HCCL has no {op} of {dtype}"
    if "float" not in dtype.name:
        overflows = dtype.itemsize < 4 and op in ("sum", "prod")
        return f"HCCL does not promise that {dtype} wraps around" if overflows else None
    if call.deterministic:
        return "the group is deterministic, and HCCL has its own order of summation"
    return "HCCL does not promise that max and min keep NaN" if op in ("max", "min") else None


def _declines_slices(call: Call) -> str | None:
    even = len({*call.params["sizes"]}) == 1
    runs = all(length == 1 for length in call.inputs[0].shape[: call.params["dim"]])
    return None if even and runs else "the slices are uneven or strided"


def _declines_scatter(call: Call) -> str | None:
    return _declines_slices(call) or _declines_reduction(call)


def _offer(
    op: str,
    build: Callable[[Call, Communicator], Runner],
    declines: Callable[[Call], str | None] = lambda call: None,
) -> Implementation:
    return Implementation(op, "hccl", op, build, declines, 50, understands={"op": _cann.REDUCE_OPS})


IMPLEMENTATIONS = (
    _offer("all_reduce", _reduction("HcclAllReduce"), _declines_reduction),
    _offer("reduce_scatter", _reduction("HcclReduceScatter"), _declines_scatter),
    _offer("all_gather", _all_gather, _declines_slices),
    _offer("broadcast", _broadcast),
    _offer("exchange_bytes", _exchange_bytes),
    _offer("send", _message),
    _offer("recv", _message),
)
