"""Runners that queue NCCL calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cuda.bindings import driver as cu
from nccl.bindings import nccl

from _unicomm_shared.gpu.batching import open_batch
from _unicomm_shared.gpu.driver import checked
from unicomm.plugin import Call, PointerRunner, Route, Runner

from ._communicator import Communicator, Message, group_of
from ._grouping import NativeCall
from ._progress import Kind

_BYTE = int(nccl.DataType.Uint8)


def all_reduce(call: Call, communicator: Communicator) -> Runner:
    return _reduction(nccl.all_reduce, call, communicator)


def reduce_scatter(call: Call, communicator: Communicator) -> Runner:
    return _reduction(nccl.reduce_scatter, call, communicator)


def reduce(call: Call, communicator: Communicator) -> Runner:
    """A reduce-scatter in which one rank gets everything."""
    sizes, (x,) = call.params["sizes"], call.inputs
    root = sizes.index(max(sizes))
    return _collective(nccl.reduce, call, communicator, x.numel, *_summing(call), root)


def all_gather(call: Call, communicator: Communicator) -> Runner:
    return _collective(nccl.all_gather, call, communicator, call.inputs[0].nbytes, _BYTE)


def broadcast(call: Call, communicator: Communicator) -> Runner:
    nbytes, src = call.inputs[0].nbytes, call.params["src"]
    return _collective(nccl.broadcast, call, communicator, nbytes, _BYTE, src)


def _reduction(function: Callable[..., None], call: Call, communicator: Communicator) -> Runner:
    return _collective(function, call, communicator, call.outputs[0].numel, *_summing(call))


def _summing(call: Call) -> tuple[int, int]:
    dtype = nccl.DataType[call.inputs[0].dtype.name.capitalize()]
    return int(dtype), int(nccl.RedOp[call.params["op"].capitalize()])


def _collective(
    function: Callable[..., None], call: Call, communicator: Communicator, count: int, *more: int
) -> Runner:
    stream, nbytes = communicator.stream_getter(call), call.outputs[0].nbytes

    def run(x: int, out: int) -> None:
        if count:
            now = stream()
            collective = partial(function, x, out, count, *more, communicator.comm, now)
            communicator.queue(collective, now, results=[(out, nbytes)])

    return PointerRunner(call.framework, run)


def exchange_bytes(call: Call, communicator: Communicator) -> Runner:
    pointer, current, rank = call.framework.pointer, communicator.stream_getter(call), call.rank
    routes: list[Route] = call.params["routes"]
    arrivals = ((route.target, [part for part in route.recv if part.nbytes]) for route in routes)
    spans = [
        (target, min(p.offset for p in parts), max(p.offset + p.nbytes for p in parts))
        for target, parts in arrivals
        if parts
    ]

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        stream = current()
        transfers: list[NativeCall] = []
        results = [(pointer(outputs[target]) + first, end - first) for target, first, end in spans]
        with communicator.gpu:
            for route in routes:
                source, target = pointer(inputs[route.source]), pointer(outputs[route.target])
                for peer, (sent, received) in enumerate(zip(route.send, route.recv, strict=True)):
                    origin, destination = source + sent.offset, target + received.offset
                    if peer != rank:
                        link = _BYTE, peer, communicator.comm, stream
                        if sent.nbytes:
                            transfers.append(partial(nccl.send, origin, sent.nbytes, *link))
                        if received.nbytes:
                            transfers.append(
                                partial(nccl.recv, destination, received.nbytes, *link)
                            )
                    elif sent.nbytes and origin != destination:
                        checked(cu.cuMemcpyDtoDAsync(destination, origin, sent.nbytes, stream))
        communicator.queue(group_of(transfers), stream, results=results)

    return run


def send(call: Call, communicator: Communicator) -> Runner:
    queue = _message("send", nccl.send, call, communicator)
    return lambda inputs, outputs: queue(inputs[0])


def recv(call: Call, communicator: Communicator) -> Runner:
    queue = _message("recv", nccl.recv, call, communicator)
    return lambda inputs, outputs: queue(outputs[0])


def _message(
    kind: Kind, function: Callable[..., None], call: Call, communicator: Communicator
) -> Callable[[Any], None]:
    nbytes, peer = (call.inputs or call.outputs)[0].nbytes, call.params["peer"]
    pointer, stream = call.framework.pointer, communicator.stream_getter(call)

    def queue(tensor: Any) -> None:
        if nbytes:
            now, address = stream(), pointer(tensor)
            transfer = partial(function, address, nbytes, _BYTE, peer, communicator.comm, now)
            results = [(address, nbytes)] if kind == "recv" else []
            if batch := open_batch():
                message = Message(communicator, transfer, now, kind, results)
                batch.add(message, address, Communicator.queue_as_one_group)
            else:
                communicator.queue(transfer, now, kind, results)

    return queue
