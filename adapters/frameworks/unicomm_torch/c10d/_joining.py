"""Makes a unicomm group of the processes that share a torch store."""

from __future__ import annotations

import functools
import hashlib
import secrets
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import unicomm as uc
from unicomm.plugin import NativeGroup, await_ranks

from .._gloo import beside
from .._groups import Described, communicator_of

_MAX_SECONDS = 1e9


def seconds(timeout: timedelta) -> float:
    return min(timeout.total_seconds(), _MAX_SECONDS)


def world_around(rank: int, global_ranks: Sequence[int] | None) -> uc.Group | None:
    """The default process group's own, if that is on unicomm and these ranks are among its."""
    world = communicator_of(dist.group.WORLD) if global_ranks and dist.is_initialized() else None
    if world and global_ranks and global_ranks[rank] == world.rank:
        return world.on_cpu.group if max(global_ranks) < world.size else None
    return None


class Meeting:
    """Its waits are unicomm's, as the store's own name nobody and count the time in suspension."""

    def __init__(
        self, rank: int, global_ranks: Sequence[int], world: uc.Group | None, timeout: timedelta
    ) -> None:
        self._rank, self._global_ranks = rank, global_ranks
        self._world, self._seconds = world, seconds(timeout)
        #: Of the unused part. No other group has it.
        self.name = ""

    def unused_part(self, store: Any) -> Any:
        """Collective. Keys that no earlier group has used.

        torch gives a destroyed group's keys to the next, and torchrun a failed job's to its
        restart. So each rank posts a new token, and the tokens that all have read name the part.
        """
        tokens, arrivals = self._keys("unicomm/token"), self._keys("arrived")
        store.set(tokens[self._rank], secrets.token_hex(8))
        part = store

        def absent() -> Iterator[int]:
            nonlocal part
            digest = hashlib.sha256(b"".join(store.multi_get(tokens))).hexdigest()[:32]
            self.name = f"unicomm/{digest}"
            part = dist.PrefixStore(self.name, store)
            part.set(arrivals[self._rank], "1")
            return _without_key(part, arrivals, self._global_ranks)

        self._joined(store, tokens)
        await_ranks(self._world, absent, self._seconds)
        return part

    def join(self, store: Any) -> uc.Group:
        def all_gather(data: bytes) -> bytes:
            cards = self._keys("card")
            store.set(cards[rank], data)
            return self._joined(store, cards)

        rank, size, number = self._rank, len(self._global_ranks), self._global_ranks[self._rank]
        network = functools.partial(beside, store, rank, number)
        native = Described(NativeGroup(object(), rank, size, all_gather, network, job_rank=number))
        try:
            return uc.adopt(native, timeout=self._seconds)
        finally:
            del native.description  # a traceback would keep it, and its store holds a port

    def _keys(self, name: str) -> list[str]:
        return [f"{name}/{rank}" for rank in range(len(self._global_ranks))]

    def _joined(self, store: Any, keys: list[str]) -> bytes:
        absent = functools.partial(_without_key, store, keys, self._global_ranks)
        await_ranks(self._world, absent, self._seconds)
        return b"".join(store.multi_get(keys))


def _without_key(store: Any, keys: list[str], ranks: Sequence[int]) -> Iterator[int]:
    """It halves them, so that a large job's store is not asked about each rank by every rank."""
    if store.check(keys):
        return
    if half := len(keys) // 2:
        yield from _without_key(store, keys[:half], ranks[:half])
        yield from _without_key(store, keys[half:], ranks[half:])
    else:
        yield ranks[0]
