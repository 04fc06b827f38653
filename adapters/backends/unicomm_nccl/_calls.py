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
    current, comm, first_output = (
        communicator.stream_getter(call),
        communicator.comm,
        len(call.inputs),
    )

    def runner_for(routes: Sequence[Route]) -> Runner:
        # An operand is an index into the addresses.
        transfers, copies, spans = [], [], []
        for source, target, sends, recvs, _ in routes:
            target += first_output
            for peer, (sent, received) in enumerate(zip(sends, recvs, strict=True)):
                if peer == call.rank:
                    copies.append((source, sent.offset, target, received.offset, sent.nbytes))
                    continue
                if nbytes := sent.nbytes:
                    transfers.append((nccl.send, source, sent.offset, nbytes, peer))
                if nbytes := received.nbytes:
                    transfers.append((nccl.recv, target, received.offset, nbytes, peer))
            if ends := [r.offset + n for r in recvs if r.nbytes for n in (0, r.nbytes)]:
                spans.append((target, min(ends), max(ends) - min(ends)))

        def run(*addresses: int) -> None:
            stream = current()
            for source, start, target, place, nbytes in copies:
                origin, destination = addresses[source] + start, addresses[target] + place
                if nbytes and origin != destination:
                    with communicator.gpu:
                        checked(cu.cuMemcpyDtoDAsync(destination, origin, nbytes, stream))
            calls: list[NativeCall] = [
                partial(function, addresses[operand] + start, nbytes, _BYTE, peer, comm, stream)
                for function, operand, start, nbytes, peer in transfers
            ]
            results = [(addresses[operand] + start, nbytes) for operand, start, nbytes in spans]
            communicator.queue(group_of(calls), stream, results=results)

        return PointerRunner(call.framework, run)

    runner: Any = runner_for(call.params["routes"])
    runner.rerouted = lambda routes: communicator.releasing_stream(runner_for(routes))
    return runner  # type: ignore[no-any-return]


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
