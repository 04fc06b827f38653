"""Checked messages between hosts, with waits that end when the group fails."""

from __future__ import annotations

import contextlib
import functools
import struct
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .._contracts.errors import CommError, MismatchError, PeerLostError, unequal_sizes
from .._contracts.network import Channel, Message
from .._discovery.placement import Placement
from .._health.history import signature
from .._health.monitor import Monitor, Purpose
from .._system.interrupts import ignoring, reraise_interrupt
from .._system.outcome import Outcome, result_of
from .._system.worker import Worker

T = TypeVar("T")
#: By peer: the buffers that go to it, or that it fills.
Parts = Mapping[int, Sequence[memoryview]]

_CALLS, _MESSAGES, _PAIRING = range(3)  # lanes
#: Leads every transfer: the call's identity, a hash of the lengths, their sum, the call's text,
#: and for the statistics the time of day, and the rank that has delayed the sender, and how long.
#: Gloo ends the process if a message is longer than its buffer, so none is posted unchecked.
_HEADER = struct.Struct("<QqQ592sdqd")
_INLINE_BYTES = 32 << 10  # up to this, the data travels with the header
_PIECE_BYTES = 1 << 30  # MPI before version 4 counts in 32 bits
_BUFFERED_BYTES = 512 << 10  # for each peer, as on `shm`
_MAX_SWAPPED_BYTES = 16 << 20
_LENGTH = struct.Struct("<Q")
_CLOSE_SECONDS = 1.0

#: The memory of abandoned transfers, which a late peer could still write to.
_abandoned: list[object] = []


class _Arrival(NamedTuple):
    """Of the last header of a transfer."""

    peer: int
    time: float
    delay: tuple[int, float]


def _nothing() -> None:
    pass


class Wire:
    """A group's connections to other hosts, found at `Peers.wire`.

    It puts a checked header before each transfer, and its waits end when the group fails. Only the
    backend that `engine` names may use it.
    """

    def __init__(self, key: str, placement: Placement, monitor: Monitor) -> None:
        #: The backend that may use it.
        self.engine = placement.network.engine
        self._monitor = monitor
        self._workers: dict[object, Worker] = defaultdict(Worker)
        #: By peer: the sends that have returned but not yet left, and their sizes.
        self._buffered: dict[int, deque[tuple[Outcome[Any], int]]] = defaultdict(deque)
        others = [rank for rank in range(monitor.size) if rank != monitor.rank]
        connect = functools.partial(placement.network.channel, key, placement.addresses)
        try:
            self._channel: Channel = self._wait(self._workers[_CALLS].submit(connect), others)
        except BaseException:
            self._workers[_CALLS].close()
            raise
        monitor.is_broken = self._channel.is_broken

    def exchange(
        self, sends: Parts, recvs: Parts, owners: object, meanwhile: Callable[[], None] = _nothing
    ) -> None:
        """Part of a collective call. `sends` and `recvs` name the same peers, who do likewise.

        `owners` keeps the memory alive. `meanwhile` runs during the transfer, or else before it.
        """
        if not sends:
            return meanwhile()
        label = self._monitor.call_log.chain(), self._monitor.history.latest_call()
        self._run(_CALLS, _CALLS, label, sends, recvs, owners, meanwhile)
        self._monitor.show_wait()

    def send(self, peer: int, text: str, data: memoryview, owner: object) -> None:
        """Returns once `data` is buffered or has left. `text` must equal the receiver's."""
        label, queue = (signature(text)[0], f"send({text})"), self._buffered[peer]
        fits = len(data) <= _BUFFERED_BYTES
        room = _BUFFERED_BYTES - len(data)
        while queue and (queue[0][0].done() or sum(nbytes for _, nbytes in queue) > room):
            self._wait(queue.popleft()[0], [peer], "send")
        if not fits:
            return self._run(("send", peer), _MESSAGES, label, {peer: [data]}, {}, owner)
        parts = {peer: [memoryview(bytearray(data))]}
        job = functools.partial(self._converse, _MESSAGES, label, parts, {}, self._monitor.check)
        queue.append((self._workers["send", peer].submit(job), len(data) + _HEADER.size))

    def recv(self, peer: int, text: str, data: memoryview, owner: object) -> None:
        """Fills `data` with the peer's next message. `owner` keeps that memory alive."""
        label = signature(text)[0], f"recv({text})"
        self._run(("recv", peer), _MESSAGES, label, {}, {peer: [data]}, owner)

    def _swap(self, peers: Collection[int], data: bytes, in_call: bool = True) -> dict[int, bytes]:
        """Gives the peers `data` and returns theirs, of any length."""

        def step(mine: bytes, lengths: Mapping[int, int]) -> dict[int, bytes]:
            sends = {peer: [memoryview(bytearray(mine))] for peer in peers}
            recvs = {peer: [memoryview(bytearray(lengths[peer]))] for peer in peers}
            if in_call:
                self.exchange(sends, recvs, None)
            else:
                self._run(("pair", *peers), _PAIRING, (0, "set-up"), sends, recvs, None)
            return {peer: bytes(view) for peer, (view,) in recvs.items()}

        told = step(_LENGTH.pack(len(data)), dict.fromkeys(peers, _LENGTH.size))
        lengths = {peer: _LENGTH.unpack(length)[0] for peer, length in told.items()}
        for peer, length in lengths.items():
            if length > _MAX_SWAPPED_BYTES:
                raise CommError(f"rank {peer} offers {length} bytes of set-up data", [peer])
        return step(data, lengths)

    def _check(self) -> None:
        """Raises the error of a buffered send. One that waits for its receive is no error."""
        for peer, queue in list(self._buffered.items()):
            while queue and queue[0][0].done():
                self._wait(queue.popleft()[0], [peer], "send")

    def _flush(self) -> None:
        """Waits for the buffered sends, except to ranks that will never receive them."""
        if any(self._buffered.values()):
            self._monitor.call_log.leave()  # or two ranks could wait here for each other
        for peer, queue in list(self._buffered.items()):
            with ignoring(PeerLostError):
                while queue:
                    result_of(queue.popleft()[0], self._ticker([peer], "close"))

    def _close(self, stalled: bool) -> None:
        self._channel.close(stalled)
        for worker in self._workers.values():
            worker.close(0 if stalled else _CLOSE_SECONDS)
        del self._channel

    def _run(
        self,
        thread: object,
        lane: int,
        label: tuple[int, str],
        sends: Parts,
        recvs: Parts,
        owners: object,
        meanwhile: Callable[[], None] = _nothing,
    ) -> None:
        if not (peers := [*(sends or recvs)]):
            return
        purpose: Purpose = "call" if lane == _CALLS else "send" if sends else "recv"
        waits = self._monitor.waits
        delay = waits.take_longest() if lane == _CALLS else (0, 0)
        converse = functools.partial(self._converse, lane, label, sends, recvs, delay=delay)
        try:
            if self._channel.blocks:
                future = self._workers[thread].submit(lambda: converse(_nothing))
                meanwhile()
                start = time.monotonic()
                last = self._wait(future, peers, purpose)
            else:
                meanwhile()
                start = time.monotonic()
                with self._naming_the_cause():
                    last = converse(self._ticker(peers, purpose))
        except BaseException:
            _abandoned.append((sends, recvs, owners))
            raise
        waits.add(last.peer, max(0, last.time - start), last.delay)

    def _wait(self, future: Outcome[T], peers: list[int], purpose: Purpose = "call") -> T:
        with self._naming_the_cause():
            return result_of(future, self._ticker(peers, purpose))

    def _ticker(self, peers: list[int], purpose: Purpose) -> Callable[[], None]:
        start = time.monotonic()
        return lambda: self._monitor.watch_remote(peers, time.monotonic() - start, purpose)

    @contextlib.contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        try:
            yield
        except PeerLostError as error:
            reraise_interrupt(error)
            raise self._monitor.connection_lost(error.ranks) from error
        except CommError as error:
            reraise_interrupt(error)
            raise self._monitor.fail(error) from None

    def _converse(
        self,
        lane: int,
        label: tuple[int, str],
        sends: Parts,
        recvs: Parts,
        tick: Callable[[], Any],
        delay: tuple[int, float] = (0, 0),
    ) -> _Arrival:
        identity, text = label
        heads: list[Message] = []
        bodies: tuple[list[Message], list[Message]] = [], []
        for peer, views in sends.items():
            shape, total = _measure(views)
            fields = identity, shape, total, text.encode(errors="replace"), time.time(), *delay
            head = bytearray(_HEADER.pack(*fields))
            if total <= _INLINE_BYTES:
                for view in views:
                    head += view
            else:
                bodies[0].extend(_pieces(peer, views))
            heads.append((peer, memoryview(head)))
        slots = [(peer, memoryview(bytearray(_HEADER.size + _INLINE_BYTES))) for peer in recvs]
        self._channel.transfer(lane, heads, slots, tick)
        # A channel does not say in which order they came, so the hosts' clocks decide.
        stamps = [(*_HEADER.unpack_from(slot)[4:], peer) for peer, slot in slots]
        _, culprit, seconds, peer = max(stamps) if stamps else (0, 0, 0, heads[0][0])
        last = _Arrival(peer, time.monotonic(), (culprit, seconds))
        for peer, slot in slots:
            views, at = recvs[peer], _HEADER.size
            if self._admit(peer, slot, label, views) > _INLINE_BYTES:
                bodies[1].extend(_pieces(peer, views))
                continue
            for view in views:
                view[:] = slot[at : at + len(view)]
                at += len(view)
        if any(bodies):
            self._channel.transfer(lane, *bodies, tick)
        return last

    def _admit(
        self, peer: int, slot: memoryview, label: tuple[int, str], views: Sequence[memoryview]
    ) -> int:
        """The length of what a peer sends, if that is what this rank expects."""
        identity, *sizes, text = _HEADER.unpack_from(slot)[:4]
        rank, expected = self._monitor.rank, _measure(views)
        if identity != label[0]:
            calls = sorted(
                {rank: label[1], peer: text.decode(errors="replace").rstrip("\0")}.items()
            )
            lines = "".join(f"\n  rank {caller}: {call}" for caller, call in calls)
            raise MismatchError(f"ranks on different hosts disagree:{lines}", [rank, peer])
        if tuple(sizes) != expected:
            raise unequal_sizes(peer, sizes[1], rank, expected[1])
        return expected[1]


def _measure(views: Sequence[memoryview]) -> tuple[int, int]:
    lengths = tuple(map(len, views))
    return hash(lengths), sum(lengths)


def _pieces(peer: int, views: Sequence[memoryview]) -> Iterator[Message]:
    for view in views:
        for start in range(0, len(view), _PIECE_BYTES):
            yield peer, view[start : start + _PIECE_BYTES]
