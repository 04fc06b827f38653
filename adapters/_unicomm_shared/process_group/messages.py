"""Tagged, asynchronous messages through host memory, on unicomm's ordered, blocking ones.

A header with the tag and length leads each. A peer's messages are read only while a receive waits
for one, and those that nobody has asked for yet are set aside.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

import unicomm as uc
from unicomm.plugin import Outcome, Worker, awake_seconds

from .staging import Bytes, Staged

_POLL_SECONDS = 0.002


class Tally(Protocol):
    """Counts of sent messages that all ranks see. A receive from any source needs them."""

    def count(self, peer: int) -> None:
        """This rank sends one more to the peer."""

    def sent_here(self) -> dict[int, int]:
        """By peer."""

    def close(self) -> None: ...


@dataclass(eq=False)
class Receive:
    tensor: Staged
    tag: int
    #: Empty for any source, until a message has matched.
    source: list[int]
    outcome: Outcome[None] = field(default_factory=Outcome)

    def takes(self, peer: int, tag: int) -> bool:
        return tag == self.tag and self.source in ([], [peer])


class Messages:
    def __init__(self, group: uc.Group, timeout: float, tally: Tally | None) -> None:
        self._group, self.timeout, self._tally = group, timeout, tally
        self._lock = threading.RLock()  # a signal handler may send during a send
        self._posted: list[Receive] = []
        #: The peer, tag and bytes of each message that came before its receive.
        self._early: list[tuple[int, int, Bytes]] = []
        self._read: Counter[int] = Counter()
        self._workers: dict[tuple[str, int], Worker] = defaultdict(Worker)
        #: By peer.
        self.latest_sends: dict[int, Outcome[None]] = {}

    def send(self, tensor: Staged, peer: int, tag: int) -> Outcome[None]:
        job = functools.partial(self._write, tensor, peer, tag)
        with self._lock:
            outcome = self.latest_sends[peer] = self._workers["send", peer].submit(job)
        return outcome

    def recv(self, tensor: Staged, peer: int | None, tag: int) -> Receive:
        receive = Receive(tensor, tag, [] if peer is None else [peer])
        with self._lock:
            at = next((i for i, early in enumerate(self._early) if receive.takes(*early[:2])), None)
            if at is None:
                self._posted.append(receive)
                if peer is None:
                    self._workers["search", 0].submit(functools.partial(self._search, receive))
                elif peer != self._group.rank:
                    self._listen(peer, 0)
                return receive
            source, _, data = self._early.pop(at)
        self._fill(receive, source, data)
        return receive

    def end(self, error: uc.CommError) -> None:
        """Comes before the group closes, which ends the reads that are left."""
        self._fail(error, lambda receive: True)
        if self._tally:
            self._tally.close()

    def close(self, seconds: float) -> None:
        for worker in list(self._workers.values()):
            worker.close(seconds)

    def _write(self, tensor: Staged, peer: int, tag: int) -> None:
        data = tensor.read()
        if peer == self._group.rank:
            return self._arrive(peer, tag, data.copy())
        if self._tally:
            self._tally.count(peer)
        uc.send(np.array([tag, len(data)], np.int64), peer, group=self._group)
        uc.send(data, peer, group=self._group)

    def _listen(self, peer: int, sent: int) -> Outcome[None]:
        """Reads while a receive names the peer, and at least the first `sent` messages."""

        def wanted() -> bool:
            with self._lock:
                return self._read[peer] < sent or any(r.source == [peer] for r in self._posted)

        def listen() -> None:
            try:
                while wanted():
                    self._read_one(peer)
            except Exception as error:
                self._fail(error, lambda receive: receive.source in ([], [peer]))

        return self._workers["recv", peer].submit(listen)

    def _read_one(self, peer: int) -> None:
        header = np.empty(2, np.int64)
        tag, nbytes = uc.recv(header, peer, group=self._group).tolist()
        self._read[peer] += 1
        with self._lock:
            receive = self._match(peer, tag)
        own = receive.tensor.own_bytes() if receive and receive.tensor.nbytes == nbytes else None
        data = np.empty(nbytes, np.uint8) if own is None else own
        try:
            uc.recv(data, peer, group=self._group)
        except Exception as error:
            if receive:
                receive.outcome.set_exception(error)
            raise
        if not receive:
            self._arrive(peer, tag, data)
        elif data is own:
            receive.outcome.set_result(None)
        else:
            self._fill(receive, peer, data)

    def _match(self, peer: int, tag: int) -> Receive | None:
        receive = next((r for r in self._posted if r.takes(peer, tag)), None)
        if receive:
            self._posted.remove(receive)
            receive.source[:] = [peer]
        return receive

    def _arrive(self, peer: int, tag: int, data: Bytes) -> None:
        with self._lock:
            if not (receive := self._match(peer, tag)):
                return self._early.append((peer, tag, data))
        self._fill(receive, peer, data)

    def _fill(self, receive: Receive, peer: int, data: Bytes) -> None:
        tensor, rank = receive.tensor, self._group.rank
        receive.source[:] = [peer]
        try:
            if len(data) != tensor.nbytes:
                raise uc.MismatchError(
                    f"rank {peer} sends {len(data)} bytes with tag {receive.tag} to rank {rank}, "
                    f"which expects {tensor.nbytes}",
                    {peer, rank},
                )
            if len(data):
                tensor.write(data)
        except Exception as error:
            receive.outcome.set_exception(error)
        else:
            receive.outcome.set_result(None)

    def _search(self, receive: Receive) -> None:
        """A read cannot be called off, so none starts before its message is known to exist."""
        start = time.monotonic()
        readers: dict[int, Outcome[None]] = {}
        try:
            if self._tally is None:
                raise uc.UnsupportedError("recv: this process group needs a source")
            while not receive.outcome.done():
                for peer, sent in self._tally.sent_here().items():
                    if sent > self._read[peer] and (peer not in readers or readers[peer].done()):
                        with self._lock:
                            readers[peer] = self._listen(peer, self._read[peer] + 1)
                if awake_seconds(time.monotonic() - start) > self.timeout:
                    raise uc.CommTimeoutError(
                        f"no rank sent a message with tag {receive.tag} to rank "
                        f"{self._group.rank} within {self.timeout:g} s"
                    )
                receive.outcome.wait(_POLL_SECONDS)
        except Exception as error:
            self._fail(error, lambda posted: posted is receive)

    def _fail(self, error: Exception, concerns: Callable[[Receive], bool]) -> None:
        with self._lock:
            failed = [*filter(concerns, self._posted)]
            self._posted = [receive for receive in self._posted if receive not in failed]
        for receive in failed:
            receive.outcome.set_exception(error)
