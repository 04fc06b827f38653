"""The primitives, from which every op follows."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from unicomm.plugin import Call, Connection, Region, Route, Runner, Wire

_ADDRESS_SPACE = ctypes.c_ubyte * (1 << 56)


class Wired(Connection):
    def __init__(self, wire: Wire) -> None:
        self.wire = wire


def memory(call: Call, tensor: Any, nbytes: int) -> memoryview:
    """A dense tensor's bytes. The view does not keep the tensor alive."""
    if not nbytes:
        return memoryview(bytearray())
    return memoryview(_ADDRESS_SPACE.from_address(call.framework.pointer(tensor))).cast("B")[
        :nbytes
    ]


def exchange_bytes(call: Call, wired: Wired) -> Runner:
    routes: list[Route] = call.params["routes"]
    host, rank = call.on_host(), call.rank
    near = [p for p in range(call.size) if call.hosts[p] == call.hosts[rank]] if host else [rank]
    far = [peer for peer in range(call.size) if peer not in near]
    local = [
        route._replace(
            send=tuple(route.send[p] for p in near), recv=tuple(route.recv[p] for p in near)
        )
        for route in routes
    ]
    through_memory = host and host.step("exchange", call.inputs, call.outputs, routes=local)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        sources = [memory(call, inputs[r.source], call.inputs[r.source].nbytes) for r in routes]
        targets = [memory(call, outputs[r.target], call.outputs[r.target].nbytes) for r in routes]

        def parts(peer: int, views: list[memoryview], side: str) -> list[memoryview]:
            return [_cut(v, getattr(r, side)[peer]) for v, r in zip(views, routes, strict=True)]

        def on_this_host() -> None:
            if through_memory:
                return through_memory(inputs, outputs)
            own = zip(parts(rank, sources, "send"), parts(rank, targets, "recv"), strict=True)
            for source, target in own:
                target[:] = source

        sends = {peer: parts(peer, sources, "send") for peer in far}
        recvs = {peer: parts(peer, targets, "recv") for peer in far}
        wired.wire.exchange(sends, recvs, (inputs, outputs), on_this_host)

    return run


def send(call: Call, wired: Wired) -> Runner:
    (spec,), peer = call.inputs, call.params["peer"]

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        x, number = inputs
        wired.wire.send(peer, f"message {number}, {spec}", memory(call, x, spec.nbytes), x)

    return run


def recv(call: Call, wired: Wired) -> Runner:
    (spec,), peer = call.outputs, call.params["peer"]

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        (out,), (number,) = outputs, inputs
        wired.wire.recv(peer, f"message {number}, {spec}", memory(call, out, spec.nbytes), out)

    return run


def _cut(view: memoryview, region: Region) -> memoryview:
    return view[region.offset : region.offset + region.nbytes]
