"""Finds out which ranks of a job share a host."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._contracts.errors import CommError, CommTimeoutError, MismatchError, name_ranks
from .._contracts.network import Network
from .._system.outcome import result_of
from .._system.worker import Worker

_POLL_SECONDS = 0.01
_ROLL = "unicomm/roll"


class Placement(NamedTuple):
    """Where the ranks of a group are."""

    network: Network
    #: By rank: its number in the network.
    addresses: list[int]
    #: By rank: its host, which is named by its first rank.
    hosts: list[int]

    def of(self, ranks: Sequence[int]) -> Placement:
        addresses = [self.addresses[rank] for rank in ranks]
        return Placement(self.network, addresses, first_alike([self.hosts[r] for r in ranks]))


def first_alike(values: Sequence[object]) -> list[int]:
    firsts: dict[object, int] = {}
    return [firsts.setdefault(value, index) for index, value in enumerate(values)]


def place() -> str:
    """Equal for processes that can meet on a Unix socket. A hostname says less."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    facts = f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{os.geteuid()}"
    return hashlib.sha256(facts.encode()).hexdigest()[:32]


def meet(network: Network, rank: int, size: int, timeout: float) -> tuple[str, Placement]:
    """Collective: a key that no other job has, and the job's placement."""
    meeting, worker = _Meeting(network, rank, size), Worker()
    deadline = time.monotonic() + timeout

    def tick() -> None:
        if time.monotonic() > deadline:
            late = meeting.missing
            raise CommTimeoutError(f"{name_ranks(late)} did not join within {timeout:g} s", late)

    try:
        roll = result_of(worker.submit(meeting.answer if rank else meeting.call), tick)
    except ConnectionError as error:
        raise CommError(f"init: the job's store cannot be reached: {error}") from None
    finally:
        meeting.over = True
        worker.close(1)
    places = [entry["place"] for entry in roll["present"]]
    return roll["token"], Placement(network, [*range(size)], first_alike(places))


class _Meeting:
    """Rank 0 calls the roll. Fresh tokens on both sides tell a restarted job from its last run."""

    def __init__(self, network: Network, rank: int, size: int) -> None:
        self._network, self._rank, self._size = network, rank, size
        self._me: Any = {"token": secrets.token_hex(16), "place": place(), "size": size}
        self.missing = [0] if rank else [*range(1, size)]
        self.over = False

    def call(self) -> Any:
        token, present, told = self._me["token"], {0: self._me}, None
        while not self.over:
            if told != self.missing:
                told = self.missing
                everyone = None if told else [present[rank] for rank in range(self._size)]
                roll = {"token": token, "missing": told, "present": everyone}
                self._network.post(_ROLL, json.dumps(roll).encode(), range(1, self._size))
                if everyone:
                    return self._of_one_size(roll)
            time.sleep(_POLL_SECONDS)
            for rank in self.missing:
                heard, entry = self._read(f"{_ROLL}/{rank}") or (None, None)
                if heard == token:
                    present[rank] = entry
            self.missing = [rank for rank in self.missing if rank not in present]

    def answer(self) -> Any:
        answered = None
        while not self.over:
            roll = self._read(_ROLL)
            if roll and self._me in (roll["present"] or ()):
                return self._of_one_size(roll)
            if roll and not roll["present"]:
                self.missing = [rank for rank in roll["missing"] if rank != self._rank] or [0]
                if answered != roll["token"]:
                    answered = roll["token"]
                    entry = json.dumps([answered, self._me]).encode()
                    self._network.post(f"{_ROLL}/{self._rank}", entry, [0])
            time.sleep(_POLL_SECONDS)

    def _read(self, key: str) -> Any:
        return json.loads(self._network.read(key) or "null")

    def _of_one_size(self, roll: Any) -> Any:
        sizes = [entry["size"] for entry in roll["present"]]
        for rank, size in enumerate(sizes):
            if size != sizes[0]:
                message = f"rank {rank} joined a job of {size} ranks, and rank 0 one of {sizes[0]}"
                raise MismatchError(message, [0, rank])
        return roll
