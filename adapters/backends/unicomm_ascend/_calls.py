"""Runners that queue HCCL calls. What only moves goes as bytes, so it can have any dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from unicomm.plugin import Call, DType, Implementation, Runner, Spec

from . import _cann
from ._cann import BYTE, Item
from ._communicator import Communicator
from ._linking import size_class
from ._memory import address

_BATCH = "HcclBatchSendRecv"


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
            with communicator.queueing(call) as place:
                communicator.launch(kind, function, x, out, count, *more, *place)

    return run


def _broadcast(call: Call, communicator: Communicator) -> Runner:
    nbytes, src = call.inputs[0].nbytes, call.params["src"]
    kind = "HcclBroadcast", src, size_class(nbytes)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        if nbytes:
            x, out = address(call, inputs[0]), address(call, outputs[0])
            with communicator.queueing(call) as (comm, stream):
                if call.rank == src:
                    _copy(out, x, nbytes, stream)
                communicator.launch(kind, "HcclBroadcast", out, nbytes, BYTE, src, comm, stream)

    return run


def _exchange_bytes(call: Call, communicator: Communicator) -> Runner:
    """In batches, as a lone send blocks the stream until its receive runs.

    Each route has its own, as CANN 8.0 takes only one send and one receive for each peer.
    """

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        if not communicator.is_linked(_BATCH):
            _link_every_pair(call, communicator)
        for route in call.params["routes"]:
            source = address(call, inputs[route.source])
            target = address(call, outputs[route.target])
            items = [
                Item(kind, base + region.offset, region.nbytes, BYTE, peer)
                for peer, pair in enumerate(zip(route.send, route.recv, strict=True))
                for kind, base, region in zip(_cann.SEND_RECV, (source, target), pair, strict=True)
                if region.nbytes and peer != call.rank
            ]
            sent, received = route.send[call.rank], route.recv[call.rank]
            with communicator.queueing(call) as (comm, stream):
                _copy(target + received.offset, source + sent.offset, sent.nbytes, stream)
                if items:
                    batch = (Item * len(items))(*items)
                    _cann.call(_BATCH, batch, len(items), comm, stream)

    return run


def _link_every_pair(call: Call, communicator: Communicator) -> None:
    """A byte each way. No rank knows when its peers will first have something for each other."""
    scratch = call.framework.empty(Spec((2, call.size), DType("uint8", 1), call.device))
    items = [
        Item(kind, address(call, scratch) + kind * call.size + peer, 1, BYTE, peer)
        for peer in range(call.size)
        for kind in _cann.SEND_RECV
        if peer != call.rank
    ]
    with communicator.queueing(call) as place:
        communicator.launch(_BATCH, _BATCH, (Item * len(items))(*items), len(items), *place)


def _message(call: Call, communicator: Communicator) -> Runner:
    nbytes, peer = (call.inputs or call.outputs)[0].nbytes, call.params["peer"]
    function = "HcclSend" if call.inputs else "HcclRecv"

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        if nbytes:
            buffer = address(call, (outputs or inputs)[0])
            with communicator.queueing(call) as place:
                _cann.call(function, buffer, nbytes, BYTE, peer, *place)
                communicator.watch_message()

    return run


def _copy(target: int, source: int, nbytes: int, stream: int) -> None:
    if nbytes and target != source:
        kind = _cann.DEVICE_TO_DEVICE
        _cann.call("aclrtMemcpyAsync", target, nbytes, source, nbytes, kind, stream)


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
