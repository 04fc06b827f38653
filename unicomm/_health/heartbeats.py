"""The call log's counterpart between hosts: each rank's progress, and the group's failure."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .._discovery.placement import Placement
from .._system.clock import awake_since
from .._system.native import CallLog
from .._system.outcome import Outcome
from .._system.worker import Worker

_TICK_SECONDS = 0.05
_BEAT_SECONDS = 0.25
_STORE_CALLS_A_SECOND = 2000  # from all ranks together
_READS_A_TICK = 4
#: How long a rank waits for the store before it takes itself to be cut off.
_PATIENCE_SECONDS = 1.5
#: The store's holder does not stay for ranks that have shown no life for so long.
_MUTE_SECONDS = 5.0


class Status(NamedTuple):
    calls: int = 0
    #: The texts of its latest calls, the last one last.
    recent: list[str] = []  # noqa: RUF012
    #: The peers of the send and of the recv that it is in, or -1.
    partners: list[int] = [-1, -1]  # noqa: RUF012
    #: It makes no more calls, though it may still hold buffered sends.
    left: bool = False
    closed: bool = False
    beat: int = 0
    #: The fields of a `Note`.
    note: Sequence[Any] | None = None
    #: The numbers of some of its calls, each with the digest of all up to it.
    digests: Sequence[Sequence[int]] = ()
    #: `Ledger.statement`.
    ledger: dict[str, Any] = {}  # noqa: RUF012


class Heartbeats:
    """Only threads of its own touch the network, as a cut link blocks them for ever."""

    def __init__(
        self,
        key: str,
        rank: int,
        placement: Placement,
        status: Callable[[], Status],
        call_log: CallLog,
    ) -> None:
        self._key, self._rank, self._status = key, rank, status
        #: It holds this host's failure. None once the group has closed.
        self._call_log: CallLog | None = call_log
        self._network, self._addresses = placement.network, placement.addresses
        self._tick = max(_TICK_SECONDS, len(self._addresses) / _STORE_CALLS_A_SECOND)
        self._period = max(_BEAT_SECONDS, self._tick)
        self._beats, self._last_beat = 0, 0.0
        #: By rank: its latest status, and when that was first seen.
        self._heard: dict[int, tuple[Status, float]] = {}
        #: By rank: when it was first seen to have left.
        self._left: dict[int, float] = {}
        self._wanted: dict[int, None] = {}
        #: The store has gone with the rank that held it, so silence says nothing.
        self.orphaned = False
        self._failed = False
        self._closing = threading.Event()
        self._worker = Worker()
        self._thread = threading.Thread(
            target=self._keep_up, name="unicomm-heartbeats", daemon=True
        )
        self._thread.start()

    def status(self, rank: int) -> Status:
        """As last heard."""
        return self._heard[rank][0] if rank in self._heard else Status()

    def follow(self, ranks: Iterable[int]) -> None:
        """Has these ranks' statuses read again soon."""
        self._wanted.update(dict.fromkeys(ranks))

    def age(self, rank: int) -> float:
        """Seconds since the rank's status last changed."""
        return awake_since(self._heard.setdefault(rank, (Status(), time.monotonic()))[1])

    def overdue(self, rank: int) -> float:
        """Seconds for which the rank's next status has been due."""
        ticks = 1 + len(self._wanted) // _READS_A_TICK  # in a large group, a round takes many
        return max(0, self.age(rank) - self._period - ticks * self._tick)

    def absence(self, rank: int) -> float:
        """Seconds since the rank was seen to have left."""
        return awake_since(self._left[rank]) if rank in self._left else 0

    def silent(self) -> list[int] | None:
        """Reads every status twice: the open ranks that show no life, or None if cut off."""
        others = [rank for rank in range(len(self._addresses)) if rank != self._rank]
        if not all(self._ask(self._refresh, rank) for rank in others):
            return None
        before = {rank: self.status(rank) for rank in others}
        deadline = time.monotonic() + 8 * self._period  # a busy rank may miss several beats
        while before and time.monotonic() < deadline:
            time.sleep(self._tick)
            if not all(self._ask(self._refresh, rank) for rank in before):
                return None
            before = {r: s for r, s in before.items() if s == self.status(r) and not s.closed}
        return [*before]

    def has_lost_store(self) -> bool:
        """Whether the store has ended, as opposed to being slow or cut off."""
        probe = self._worker.submit(lambda: self._settle(None))
        return probe.wait(_PATIENCE_SECONDS) and probe.exception() is not None

    def announce(self, report: bytes | None) -> None:
        """Posts a failure, if given, unless another host has. Whichever stands is latched here."""
        self._ask(self._settle, report)

    def close(self) -> None:
        self._closing.set()
        last = self._status()._replace(left=True, closed=True)
        self._status, self._call_log = lambda: last, None
        if not self.orphaned:
            self._worker.submit(self._beat)
        self._worker.close(_PATIENCE_SECONDS)
        self._thread.join()
        del self._thread  # as in Worker.close

    def outlast(self, timeout: float, in_haste: bool) -> None:
        """After `close`: keeps the store's holder until the other ranks have closed or died.

        After a failure it stays only long enough for them to learn the cause.
        """
        start = time.monotonic()
        deadline = start + (_PATIENCE_SECONDS if in_haste or self._failed else timeout)
        others = [rank for rank in range(len(self._addresses)) if rank != self._rank]

        def attend() -> None:
            while others and time.monotonic() < deadline:
                self._refresh(rank := others[-1])
                mute = min(self.age(rank), time.monotonic() - start) > _MUTE_SECONDS
                if mute or self.status(rank).closed:
                    others.pop()
                else:
                    time.sleep(self._tick)

        worker = Worker()
        worker.submit(attend)
        worker.close(deadline - start + _PATIENCE_SECONDS)

    def _ask(self, job: Callable[..., None], *args: object) -> bool:
        outcome = self._worker.submit(lambda: job(*args))
        return outcome.wait(_PATIENCE_SECONDS) and outcome.exception() is None

    def _keep_up(self) -> None:
        turn: Outcome[None] | None = None
        while not self._closing.wait(self._tick):
            if turn is None or turn.done():
                if turn and turn.exception():
                    self.orphaned = True
                    return
                turn = self._worker.submit(self._turn)

    def _turn(self) -> None:
        # A rank that was interrupted twice has reported its failure to this host alone.
        call_log = self._call_log
        self._settle(call_log.failure() if call_log else None)
        if time.monotonic() - self._last_beat >= self._period:
            self._beat()
        for rank in [*self._wanted][:_READS_A_TICK]:
            with contextlib.suppress(KeyError):
                del self._wanted[rank]
            self._refresh(rank)

    def _beat(self) -> None:
        self._beats, self._last_beat = self._beats + 1, time.monotonic()
        self._post(str(self._rank), json.dumps(self._status()._replace(beat=self._beats)).encode())

    def _refresh(self, rank: int) -> None:
        if text := self._network.read(f"{self._key}/{rank}"):
            status = Status(*json.loads(text))
            if status != self.status(rank):
                self._heard[rank] = status, time.monotonic()
            if status.left:
                self._left.setdefault(rank, time.monotonic())

    def _settle(self, report: bytes | None) -> None:
        if first := self._network.read(f"{self._key}/failure"):
            self._failed = True
            if call_log := self._call_log:
                call_log.report(first)
        elif report:
            self._failed = True
            self._post("failure", report)

    def _post(self, name: str, value: bytes) -> None:
        ranks = (r for r in range(len(self._addresses)) if r != self._rank)
        readers = [self._addresses[rank] for rank in ranks if not self.status(rank).closed]
        self._network.post(f"{self._key}/{name}", value, readers)
