"""Has the ranks of a job meet at a store, and find out which of them share a host."""

from __future__ import annotations

import json
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .._contracts import errors
from .._contracts.errors import CommError, MismatchError
from .._contracts.network import Network
from .._system.clock import awake_since
from .._system.outcome import result_of
from .._system.worker import Worker
from . import placement
from .placement import Placement, first_alike

T = TypeVar("T")

POLL_SECONDS = 0.01
#: Set once a rank other than 0 has come to the store.
KNOCK = "unicomm/knock"
_ROLL = "unicomm/roll"
_OBJECTION = "unicomm/objection"


class Roll(NamedTuple):
    #: No other job has it.
    key: str
    placement: Placement
    #: By rank: the JSON value that it brought.
    notes: list[Any]


def at_store(
    work: Callable[[threading.Event], T], timeout: float, late: Callable[[], list[int]]
) -> T:
    """Runs `work` on a thread, as a store may block for ever. The event tells it to give up."""
    worker, over, start = Worker(), threading.Event(), time.monotonic()

    def tick() -> None:
        if awake_since(start) > timeout:
            raise errors.late_to_join(late(), timeout)

    try:
        return result_of(worker.submit(lambda: work(over)), tick)
    finally:
        over.set()
        worker.close(1)


class RollCall:
    """Rank 0 calls the roll. Fresh tokens on both sides tell a restarted job from its last run."""

    def __init__(
        self, network: Network, rank: int, size: int, timeout: float, note: object = None
    ) -> None:
        self._network, self._rank, self._size, self._timeout = network, rank, size, timeout
        token, place = secrets.token_hex(16), placement.place()
        self._me: Any = {"token": token, "place": place, "size": size, "note": note}
        self._missing = [0] if rank else [*range(1, size)]
        #: The token of the roll that this rank has answered.
        self.answered: str | None = None

    def attend(self) -> Roll:
        """Collective. Raises ConnectionError if the store is lost."""
        work = self._answer if self._rank else self._call
        roll = at_store(work, self._timeout, lambda: self._missing)
        hosts = first_alike([entry["place"] for entry in roll["present"]])
        notes = [entry["note"] for entry in roll["present"]]
        return Roll(roll["token"], Placement(self._network, [*range(self._size)], hosts), notes)

    def _call(self, over: threading.Event) -> Any:
        token, present = self._me["token"], {0: self._me}
        self._post_roll()
        try:
            while self._missing:
                if over.wait(POLL_SECONDS):
                    raise errors.late_to_join(self._missing, self._timeout)
                for rank in self._missing:
                    if entry := self._read_reply(f"{_ROLL}/{rank}", token):
                        if entry["size"] != self._size:
                            raise _other_size(rank, entry["size"], self._size)
                        present[rank] = entry
                if objection := self._read_reply(_OBJECTION, token):
                    raise errors.decode(*objection)
                if present.keys() & self._missing:
                    self._missing = [rank for rank in self._missing if rank not in present]
                    if self._missing:
                        self._post_roll()
        except CommError as error:
            self._post_roll(error=errors.encode(error))
            raise
        return self._post_roll(present=[present[rank] for rank in range(self._size)])

    def _answer(self, over: threading.Event) -> Any:
        self._network.post(KNOCK, b"1", [0])
        while not over.is_set():
            roll = json.loads(self._network.read(_ROLL) or "null")
            if roll and (roll["present"] or roll["error"]):
                if roll["token"] == self.answered:  # else it is an earlier group's
                    return self._verdict(roll)
            elif roll and not over.is_set():
                self._missing = [rank for rank in roll["missing"] if rank != self._rank] or [0]
                self._reply(roll)
            time.sleep(POLL_SECONDS)

    def _reply(self, roll: Any) -> None:
        key, token = f"{_ROLL}/{self._rank}", roll["token"]
        if self.answered != token:
            self.answered = token
            self._post_reply(key, token, self._me)
        # Rank 0 reads one entry for each rank that it expects, and so would miss these.
        if self._rank >= roll["size"] or self._read_reply(key, token) not in (None, self._me):
            self._post_reply(_OBJECTION, token, errors.encode(self._misfit(roll)))

    def _verdict(self, roll: Any) -> Any:
        if roll["error"]:
            raise errors.decode(*roll["error"])
        if self._me not in roll["present"]:
            raise self._misfit(roll)
        return roll

    def _misfit(self, roll: Any) -> MismatchError:
        if self._size != roll["size"]:
            return _other_size(self._rank, self._size, roll["size"])
        return MismatchError(f"two processes joined as rank {self._rank}", [self._rank])

    def _post_roll(self, present: object = None, error: object = None) -> Any:
        roll = {"token": self._me["token"], "size": self._size, "missing": self._missing}
        roll |= {"present": present, "error": error}
        self._network.post(_ROLL, json.dumps(roll).encode(), range(1, self._size))
        return roll

    def _post_reply(self, key: str, token: str, value: object) -> None:
        self._network.post(key, json.dumps([token, value]).encode(), [0])

    def _read_reply(self, key: str, token: str) -> Any:
        heard, value = json.loads(self._network.read(key) or "[null, null]")
        return value if heard == token else None


def _other_size(rank: int, size: int, expected: int) -> MismatchError:
    message = f"rank {rank} joined a job of {size} ranks, and rank 0 one of {expected}"
    return MismatchError(message, [0, rank])
