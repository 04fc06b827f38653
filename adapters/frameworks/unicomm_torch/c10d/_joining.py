"""Makes a unicomm group of the processes that share a torch store."""

from __future__ import annotations

import functools
import hashlib
import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import unicomm as uc
from unicomm.plugin import NativeGroup, awake_seconds

from .._gloo import _holds_store, _TorchNetwork
from .._groups import Described

_MAX_SECONDS = 1e9
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.1


def seconds(timeout: timedelta) -> float:
    return min(timeout.total_seconds(), _MAX_SECONDS)


def unused_part(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Collective. Keys that no earlier group has used.

    torch gives a destroyed group's keys to the next, and torchrun a failed job's to its restart.
    So each rank posts a new token, and the part is named by the tokens that all of them have read.
    """
    patience = _Patience(timeout)
    tokens, arrivals = _keys("unicomm/token", size), _keys("arrived", size)
    store.set(tokens[rank], secrets.token_hex(8))
    while True:
        name = hashlib.sha256(_joined(store, tokens, timeout)).hexdigest()[:32]
        part = dist.PrefixStore(f"unicomm/{name}", store)
        part.set(arrivals[rank], "1")
        if part.check(arrivals):
            return part
        patience.pause(part, arrivals)


def join(store: Any, rank: int, size: int, world_rank: int, timeout: timedelta) -> uc.Group:
    def all_gather(data: bytes) -> bytes:
        cards = _keys("card", size)
        store.set(cards[rank], data)
        return _joined(store, cards, timeout)

    network = functools.partial(_TorchNetwork, rank, _holds_store(world_rank), store.clone)
    native = Described(NativeGroup(object(), rank, size, all_gather, network, job_rank=world_rank))
    try:
        return uc.adopt(native, timeout=seconds(timeout))
    finally:
        del native.description  # a traceback would keep it, and its store holds a port


def _keys(name: str, size: int) -> list[str]:
    return [f"{name}/{rank}" for rank in range(size)]


def _joined(store: Any, keys: list[str], timeout: timedelta) -> bytes:
    patience = _Patience(timeout)
    while not store.check(keys):  # the store's own wait would count the time in suspension
        patience.pause(store, keys)
    return b"".join(store.multi_get(keys))


class _Patience:
    def __init__(self, timeout: timedelta) -> None:
        self._seconds, self._start = seconds(timeout), time.monotonic()
        self._pause = _FIRST_PAUSE_SECONDS

    def pause(self, store: Any, keys: list[str]) -> None:
        """Between two looks for the ranks' keys. It raises once the time is up."""
        if awake_seconds(time.monotonic() - self._start) > self._seconds:
            self._name_the_late(store, keys)
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    def _name_the_late(self, store: Any, keys: list[str]) -> None:
        if late := [rank for rank, key in enumerate(keys) if not store.check([key])]:
            names = f"rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}"
            raise uc.CommTimeoutError(f"{names} did not join within {self._seconds:g} s", late)
