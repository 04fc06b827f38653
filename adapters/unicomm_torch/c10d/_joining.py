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
from unicomm.plugin import NativeGroup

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
    deadline, pause = time.monotonic() + seconds(timeout), _FIRST_PAUSE_SECONDS
    tokens, arrivals = _keys("unicomm/token", size), _keys("arrived", size)
    store.set(tokens[rank], secrets.token_hex(8))
    while True:
        name = hashlib.sha256(_joined(store, tokens, timeout)).hexdigest()[:32]
        part = dist.PrefixStore(f"unicomm/{name}", store)
        part.set(arrivals[rank], "1")
        if part.check(arrivals):
            return part
        if time.monotonic() > deadline:
            _name_the_late(part, arrivals, timeout)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def join(store: Any, rank: int, size: int, world_rank: int, timeout: timedelta) -> uc.Group:
    def all_gather(data: bytes) -> bytes:
        cards = _keys("card", size)
        store.set(cards[rank], data)
        return _joined(store, cards, timeout)

    network = functools.partial(_TorchNetwork, rank, _holds_store(world_rank), store.clone)
    native = Described(NativeGroup(object(), rank, size, all_gather, network))
    try:
        return uc.adopt(native, timeout=seconds(timeout))
    finally:
        del native.description  # adopt keeps its argument for ever, and a store holds a port


def _keys(name: str, size: int) -> list[str]:
    return [f"{name}/{rank}" for rank in range(size)]


def _joined(store: Any, keys: list[str], timeout: timedelta) -> bytes:
    try:
        store.wait(keys, timedelta(seconds=seconds(timeout)))
    except RuntimeError:
        _name_the_late(store, keys, timeout)
    return b"".join(store.multi_get(keys))


def _name_the_late(store: Any, keys: list[str], timeout: timedelta) -> None:
    if late := [rank for rank, key in enumerate(keys) if not store.check([key])]:
        names = f"rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}"
        message = f"{names} did not join within {seconds(timeout):g} s"
        raise uc.CommTimeoutError(message, late) from None
