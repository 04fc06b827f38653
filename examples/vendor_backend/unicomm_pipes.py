"""A whole backend: three primitives over named pipes. unicomm makes every op out of them."""

import ctypes
import io
import os
import select
import tempfile
import time
from collections.abc import Sequence
from itertools import product

from unicomm import MismatchError
from unicomm.plugin import (
    Backend,
    Call,
    Connection,
    Device,
    Implementation,
    Peers,
    Runner,
    Tensor,
    hookimpl,
)

# One thread may send or receive while another is in a collective, so they share no pipe.
LANES = ("collectives", "messages")
#: A peer, and the bytes to send to it or to fill from it.
Transfer = tuple[int, memoryview]


class Pipes(Connection):
    def __init__(self, peers: Peers) -> None:
        self.peers, ends = peers, [*product(LANES, range(peers.size))]
        with tempfile.TemporaryDirectory() as inbox:
            for lane, peer in ends:
                os.mkfifo(f"{inbox}/{lane}{peer}")
            inboxes = peers.gather(inbox)
            self.inward = {(lane, p): open_pipe(f"{inbox}/{lane}{p}") for lane, p in ends}
            self.outward = {
                (lane, p): open_pipe(f"{inboxes[p]}/{lane}{peers.rank}") for lane, p in ends
            }
            peers.gather(None)  # all have opened their pipes, so the names may go

    def move(self, lane: str, sends: Sequence[Transfer], recvs: Sequence[Transfer]) -> None:
        """Serves all peers in turn: to wait on one full pipe could deadlock."""
        pending = {self.outward[lane, p]: (p, view, select.POLLOUT) for p, view in sends if view}
        pending |= {self.inward[lane, p]: (p, view, select.POLLIN) for p, view in recvs if view}
        since, gone = time.monotonic(), list[int]()
        while pending:
            poll = select.poll()
            for pipe, (_, _, event) in pending.items():
                poll.register(pipe, event)
            if not poll.poll(10):
                # This raises, with the rank's number, once a peer has gone or is too late.
                missing = sorted({peer for peer, _, _ in pending.values()})
                gone = self.peers.watch(missing, time.monotonic() - since, gone)
            for pipe, (peer, view, event) in list(pending.items()):
                if moved := pipe.write(view) if event == select.POLLOUT else pipe.readinto(view):
                    since, gone = time.monotonic(), []
                    pending[pipe] = peer, view[moved:], event
                    if moved == len(view):
                        del pending[pipe]

    def close(self) -> None:
        for pipe in (*self.inward.values(), *self.outward.values()):
            pipe.close()


def open_pipe(path: str) -> io.FileIO:
    return io.FileIO(os.open(path, os.O_RDWR | os.O_NONBLOCK), "r+")


def memory(call: Call, tensor: Tensor, offset: int, nbytes: int) -> memoryview:
    """Bytes of a dense tensor, of any framework. An empty tensor may have no address."""
    address = call.framework.pointer(tensor) + offset if nbytes else 0
    return memoryview((ctypes.c_ubyte * nbytes).from_address(address))


def exchange_bytes(call: Call, pipes: Pipes) -> Runner:
    def run(inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
        for route in call.params["routes"]:
            x, out = inputs[route.source], outputs[route.target]
            sends = [memory(call, x, part.offset, part.nbytes) for part in route.send]
            recvs = [memory(call, out, part.offset, part.nbytes) for part in route.recv]
            pipes.move("collectives", [*enumerate(sends)], [*enumerate(recvs)])

    return run


def message(call: Call, pipes: Pipes) -> Runner:
    """unicomm compares the ranks' collectives itself. To compare messages is a backend's job."""
    (spec,), peer = call.inputs or call.outputs, call.params["peer"]

    def run(inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
        header = f"message {inputs[-1]}, {spec}".ljust(512).encode()
        if call.op == "send":
            for view in (memoryview(header), memory(call, inputs[0], 0, spec.nbytes)):
                pipes.move("messages", [(peer, view)], [])
            return
        pipes.move("messages", [], [(peer, memoryview(sent := bytearray(len(header))))])
        if sent != header:
            both = f"send of {sent.decode().strip()} has met recv of {header.decode().strip()}"
            # The connection may be among some of the group's ranks, such as this pair.
            raise MismatchError(both, [pipes.peers.names[rank] for rank in (peer, call.rank)])
        pipes.move("messages", [], [(peer, memory(call, outputs[0], 0, spec.nbytes))])

    return run


class PipesBackend(Backend):
    name, device_type = "pipes", "cpu"

    def unfit(self, peers: Peers) -> str | None:
        return "the ranks are on several hosts" if any(peers.hosts) else None

    def connect(self, peers: Peers, device: Device) -> Connection:
        return Pipes(peers)


@hookimpl
def unicomm_backends() -> list[Backend]:
    return [PipesBackend()]


@hookimpl
def unicomm_implementations() -> list[Implementation]:
    builders = {"exchange_bytes": exchange_bytes, "send": message, "recv": message}
    return [Implementation(op, "pipes", op, build) for op, build in builders.items()]
