"""Tagged, asynchronous messages through host memory, on unicomm's ordered, blocking ones.

A header with the tag and length leads each. A peer's messages are read only while a receive waits
for one, and those that nobody has asked for yet are set aside.
"""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

import unicomm as uc
from unicomm.plugin import (
    Promise,
    Work,
    Worker,
    awake_seconds,
    enqueue,
    is_interrupt,
    lost_senders,
    reraise_interrupt,
    wait_until,
)

from .matching import Waiting
from .staging import Bytes, Staged

_THREAD_EXIT_SECONDS = 1.0


class Tally(Protocol):
    """Counts of sent messages that all ranks see. A receive from any source needs them."""

    def count(self, peer: int) -> None:
        """This rank sends one more to the peer."""

    def sent_here(self) -> dict[int, int]:
        """By peer."""

    def close(self) -> None: ...


class Receive(Promise[None]):
    """`peers` is empty for any source, until a message has matched."""

    def __init__(self, messages: Messages, tensor: Staged, peer: int | None, tag: int) -> None:
        super().__init__(messages.group, "recv", peer)
        self.tensor, self.address, self.tag = tensor, (peer, tag), tag
        self._messages, self._is_withdrawn = messages, False
        #: Whether a read from one peer brings its message, and so has its timeout.
        self._is_read = peer not in (None, messages.group.rank)

    def wait(self, timeout: float | None = None) -> None:
        """After an interrupt the caller may never look at the tensor, so it must get no message."""
        try:
            self._post_again()
            super().wait(timeout)
        except BaseException as error:
            if is_interrupt(error) and not self._is_withdrawn:
                self._is_withdrawn = self._messages.withdraw(self)
            raise

    def done(self) -> bool:
        self._post_again()
        return super().done()

    def expect(self) -> Callable[[], object]:
        self._post_again()
        if self._is_read:
            return super().expect()
        self._messages.expected.setdefault(self, time.monotonic())
        return functools.partial(self._messages.expected.pop, self, None)

    def finish(self) -> None:
        # Another receive's callback runs on the very thread that would read this one's message.
        while self._is_read and self._queue.turn.is_mine and not self.outcome.done():
            self._messages.read_one(self.peers[0])
        super().finish()

    def end(self, result: None, error: BaseException | None = None, place: object = None) -> None:
        if error is None:
            del self.tensor  # the work may be kept for long
        super().end(result, error, place)

    def _post_again(self) -> None:
        if self._is_withdrawn:
            self._is_withdrawn = False
            self._messages.post(self)


class Messages:
    def __init__(self, group: uc.Group, timeout: float, tally: Tally | None) -> None:
        self.group, self.timeout, self._tally = group, timeout, tally
        self._lock = threading.RLock()  # a signal handler may send during a send
        self._posted: Waiting[Receive] = Waiting()
        #: The peer and bytes of each message that came before its receive.
        self._early: Waiting[tuple[int, Bytes]] = Waiting()
        #: By peer: the messages that have been read, and those that are known to exist.
        self._read: Counter[int] = Counter()
        self._known: Counter[int] = Counter()
        #: The peers that are being read, with None while there is a search for senders.
        self._heard: set[int | None] = set()
        self._searcher: Worker | None = None
        #: The receives from any source, or from this rank, that someone waits for, and since when.
        self.expected: dict[Receive, float] = {}
        #: By peer.
        self.latest_sends: dict[int, Work[None]] = {}

    def send(self, tensor: Staged, peer: int, tag: int) -> Work[None]:
        job = functools.partial(self._write, tensor, peer, tag)
        work = self.latest_sends[peer] = enqueue(self.group, "send", job, peer=peer)
        if self._tally and peer != self.group.rank:
            self._tally.count(peer)
        return work

    def recv(self, tensor: Staged, peer: int | None, tag: int) -> Receive:
        if peer is None and self._tally is None:
            raise uc.UnsupportedError("recv: this process group needs a source")
        self.post(receive := Receive(self, tensor, peer, tag))
        return receive

    def post(self, receive: Receive) -> None:
        peer, tag = receive.address
        sources = range(self.group.size) if peer is None else [peer]
        try:
            with self._lock:
                if not (early := self._early.take((source, tag) for source in sources)):
                    self._posted.add(receive.address, receive)
                    return self._listen(peer)
            self._fill(receive, *early)
        except BaseException as error:
            if is_interrupt(error):
                self._give_up()
            raise

    def withdraw(self, receive: Receive) -> bool:
        """False if it has its message already. The group then fails, as that may be lost."""
        with self._lock:
            if self._posted.remove(receive.address, receive):
                return True
        self._give_up()
        return False

    def close(self, error: uc.CommError) -> None:
        """After the group's."""
        self._fail(error, [None, *range(self.group.size)])
        if self._searcher:
            self._searcher.close(_THREAD_EXIT_SECONDS)

    def _give_up(self) -> None:
        self.group.abort("was interrupted in a recv")
        rank = self.group.rank
        error = uc.PeerLostError(f"rank {rank} was interrupted in a recv", [rank])
        self._fail(error, [None, *range(self.group.size)])

    def _write(self, tensor: Staged, peer: int, tag: int) -> None:
        data = tensor.read()
        if peer == self.group.rank:
            return self._arrive(peer, tag, data.copy())
        uc.send(np.array([tag, len(data)], np.int64), peer, group=self.group)
        uc.send(data, peer, group=self.group)

    def _listen(self, peer: int | None) -> None:
        """With the lock. Nothing is read from this rank, but the search has the timeout."""
        peer = None if peer == self.group.rank else peer
        if peer in self._heard:
            return
        if peer is None:
            self._searcher = self._searcher or Worker()
            self._searcher.submit(self._search)
        else:
            enqueue(self.group, "recv", functools.partial(self._read_from, peer), peer=peer)
        self._heard.add(peer)

    def _is_wanted(self, peer: int | None) -> bool:
        """If not, the listening ends."""
        with self._lock:
            counts = self._posted.counts
            if peer is None:
                wanted = counts[None] > 0 or counts[self.group.rank] > 0
            else:
                wanted = counts[peer] > 0 or self._read[peer] < self._known[peer]
            if not wanted:
                self._heard.discard(peer)
            return wanted

    def _read_from(self, peer: int) -> None:
        try:
            while self._is_wanted(peer):
                self.read_one(peer)
        except Exception as error:
            self._fail(error, [peer, None], listener=peer)

    def read_one(self, peer: int) -> None:
        header = np.empty(2, np.int64)
        tag, nbytes = uc.recv(header, peer, group=self.group).tolist()
        with self._lock:
            self._read[peer] += 1
            receive = self._match(peer, tag)
        own = receive.tensor.own_bytes() if receive and receive.tensor.nbytes == nbytes else None
        data = np.empty(nbytes, np.uint8) if own is None else own
        try:
            uc.recv(data, peer, group=self.group)
        except Exception as error:
            if receive:
                receive.end(None, error)
            raise
        if not receive:
            self._arrive(peer, tag, data)
        elif data is own:
            receive.end(None)
        else:
            self._fill(receive, peer, data)

    def _match(self, peer: int, tag: int) -> Receive | None:
        if receive := self._posted.take([(peer, tag), (None, tag)]):
            receive.peers = [peer]
        return receive

    def _arrive(self, peer: int, tag: int, data: Bytes) -> None:
        with self._lock:
            if not (receive := self._match(peer, tag)):
                return self._early.add((peer, tag), (peer, data))
        self._fill(receive, peer, data)

    def _fill(self, receive: Receive, peer: int, data: Bytes) -> None:
        tensor, rank, receive.peers = receive.tensor, self.group.rank, [peer]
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
            reraise_interrupt(error)
            receive.end(None, error)
        else:
            receive.end(None)

    def _search(self) -> None:
        def has_ended() -> bool:
            if self._tally and self._posted.counts[None]:
                self._listen_to_senders(self._tally)
            for receive, since in [*self.expected.items()]:
                if awake_seconds(time.monotonic() - since) > self.timeout:
                    self._time_out(receive)
            return not self._is_wanted(None)

        try:
            wait_until(has_ended)
        except Exception as error:
            self._fail(error, [None], listener=None)

    def _listen_to_senders(self, tally: Tally) -> None:
        """A read cannot be called off, so none starts unless it gets a message or an error."""
        lost = lost_senders(self.group)  # first, so that their counts are final
        sent = tally.sent_here()
        with self._lock:
            peers = [peer for peer, count in sent.items() if count > self._read[peer]]
            for peer in (peers or lost) if self._posted.counts[None] else ():
                self._known[peer] = self._read[peer] + 1
                self._listen(peer)

    def _time_out(self, receive: Receive) -> None:
        with self._lock:
            if not self._posted.remove(receive.address, receive):
                return
        late = f"no rank sent a message with tag {receive.tag} to rank {self.group.rank}"
        receive.end(None, uc.CommTimeoutError(f"{late} within {self.timeout:g} s"))

    def _fail(
        self, error: Exception, sources: Iterable[int | None], listener: int | None = -1
    ) -> None:
        with self._lock:
            self._heard.discard(listener)
            failed = self._posted.take_all(sources)
        for receive in failed:
            receive.end(None, error)
