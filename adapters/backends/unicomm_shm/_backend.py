from __future__ import annotations

import ctypes
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from unicomm import MismatchError
from unicomm.plugin import (
    Backend,
    Call,
    Connection,
    Device,
    Implementation,
    Peers,
    PointerRunner,
    Route,
    Runner,
    Spec,
    env_flag,
    slices,
)

from . import _engine
from ._threads import divide_cores, threads_for

# One-shot saves a barrier, but every rank reads every other's whole message. Its limits: for two
# ranks, which move no more bytes that way; for three; and the least for any number.
_PAIR_BYTES, _TRIO_BYTES, _FEWEST_BYTES = 64 << 10, 4 << 10, 256
_LABEL_BYTES = 128


class Segments(Connection):
    def __init__(self, peers: Peers) -> None:
        self.names, self._peers = peers.names, peers
        watch = functools.partial(peers.watch, is_counted=True)
        self.collectives, self.mailbox = (
            engine(peers.share_memory(engine.nbytes(peers.size)), peers.rank, peers.size, watch)
            for engine in (_engine.Collectives, _engine.Mailbox)
        )
        self._waited = (ctypes.c_uint64 * peers.size)()
        peers.count_waits(self._waited)
        for engine in (self.collectives, self.mailbox):
            engine.count_waits(ctypes.addressof(self._waited))
        if all(peers.gather(env_flag("UNICOMM_DIRECT_READS", default=True))):
            self.collectives.enable_direct_reads()
        divide_cores(peers)

    def threads(self, call: Call) -> Any:
        return threads_for(call.framework, self._peers.threads)

    def close(self) -> None:
        del self.collectives, self.mailbox


class Shm(Backend):
    name = "shm"
    device_type = "cpu"

    def unfit(self, peers: Peers) -> str | None:
        return "the ranks are on several hosts" if any(peers.hosts) else None

    def connect(self, peers: Peers, device: Device) -> Segments:
        return Segments(peers)


def _reduction(call: Call) -> tuple[Any, Any]:
    return _engine.DType[call.inputs[0].dtype.name], _engine.ReduceOp[call.params["op"]]


def _all_reduce(one_shot: bool) -> Callable[[Call, Segments], Runner]:
    def build(call: Call, segments: Segments) -> Runner:
        threads, nbytes = segments.threads(call), call.inputs[0].nbytes
        step = segments.collectives.all_reduce(threads, one_shot, nbytes, *_reduction(call))
        return PointerRunner(call.framework, step.run)

    return build


def _reduce_scatter(call: Call, segments: Segments) -> Runner:
    regions = slices(call.inputs[0], call.params["dim"], call.params["sizes"])
    threads = segments.threads(call)
    step = segments.collectives.reduce_scatter(threads, [(0, -1, regions)], *_reduction(call))
    return PointerRunner(call.framework, step.run)


def _exchange(call: Call, segments: Segments) -> Runner:
    rank = segments.names[call.rank]

    def mismatch(peer: int, given: int, expected: int) -> None:
        peer = segments.names[peer]
        raise MismatchError(
            f"ranks disagree on the sizes of an exchange: rank {peer} sends {given} bytes "
            f"to rank {rank}, which expects {expected}",
            [peer, rank],
        )

    def rerouted(routes: Sequence[Route]) -> Runner:
        sent = [(r.source, -1 if r.picks is None else r.picks, r.send) for r in routes]
        received = [(len(call.inputs) + route.target, -1, route.recv) for route in routes]
        step = segments.collectives.exchange(segments.threads(call), sent, received, mismatch)
        return PointerRunner(call.framework, step.run)

    runner = rerouted(call.params["routes"])
    runner.rerouted = rerouted  # type: ignore[attr-defined]
    return runner


def _labeller(spec: Spec) -> Callable[[int], bytes]:
    """A message is led by its number and spec, so that the receiver can tell a wrong one."""
    text = str(spec).encode()
    if len(text) > _LABEL_BYTES - 32:
        text = text[: _LABEL_BYTES - 56] + b"... " + hashlib.sha256(text).hexdigest()[:16].encode()
    return lambda number: (b"message %d, %s" % (number, text)).ljust(_LABEL_BYTES)


def _send(call: Call, segments: Segments) -> Runner:
    (spec,), peer, write = call.inputs, call.params["peer"], segments.mailbox.write
    label, nbytes = _labeller(spec), spec.nbytes
    buffer = ctypes.create_string_buffer(_LABEL_BYTES)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        buffer.raw = label(inputs[1])
        write(peer, ctypes.addressof(buffer), _LABEL_BYTES)
        write(peer, call.framework.pointer(inputs[0]), nbytes)

    return run


def _recv(call: Call, segments: Segments) -> Runner:
    (spec,), peer, read = call.outputs, call.params["peer"], segments.mailbox.read
    label, nbytes = _labeller(spec), spec.nbytes
    buffer = ctypes.create_string_buffer(_LABEL_BYTES)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        read(peer, ctypes.addressof(buffer), _LABEL_BYTES)
        if buffer.raw != label(inputs[0]):
            sent, expected = (
                t.decode(errors="replace").strip() for t in (buffer.raw, label(inputs[0]))
            )
            sender, receiver = segments.names[peer], segments.names[call.rank]
            raise MismatchError(
                f"ranks disagree on a message:\n  rank {sender}: send({sent})"
                f"\n  rank {receiver}: recv({expected})",
                [sender, receiver],
            )
        read(peer, call.framework.pointer(outputs[0]), nbytes)

    return run


def _not_small(call: Call) -> str | None:
    peers = call.size - 1
    limit = max(4 * _TRIO_BYTES // peers**2, _FEWEST_BYTES) if peers > 1 else _PAIR_BYTES
    if peers and call.inputs[0].nbytes > limit:
        return f"two-shot is faster above {limit} bytes"
    return None


_offer = functools.partial(Implementation, understands={"op": ("avg", "max", "min", "prod")})

IMPLEMENTATIONS = [
    _offer("all_reduce", "shm", "one_shot", _all_reduce(True), priority=101, defers=_not_small),
    _offer("all_reduce", "shm", "two_shot", _all_reduce(False), priority=100),
    _offer("reduce_scatter", "shm", "reduce_scatter", _reduce_scatter, priority=100),
    Implementation("exchange", "shm", "exchange", _exchange, priority=100),
    Implementation("send", "shm", "send", _send, priority=100),
    Implementation("recv", "shm", "recv", _recv, priority=100),
]
