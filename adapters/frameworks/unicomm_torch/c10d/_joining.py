"""Makes a unicomm group of the processes that share a torch store."""

from __future__ import annotations

import functools
import hashlib
import secrets
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import unicomm as uc
from unicomm.plugin import NativeGroup, wait_until

from .._gloo import _holds_store, _TorchNetwork
from .._groups import Described

_MAX_SECONDS = 1e9


def seconds(timeout: timedelta) -> float:
    return min(timeout.total_seconds(), _MAX_SECONDS)


def unused_part(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Collective. Keys that no earlier group has used.

    torch gives a destroyed group's keys to the next, and torchrun a failed job's to its restart.
    So each rank posts a new token, and the part is named by the tokens that all of them have read.
    """
    tokens, arrivals = _keys("unicomm/token", size), _keys("arrived", size)
    store.set(tokens[rank], secrets.token_hex(8))
    part = store

    def have_all_arrived() -> bool:
        nonlocal part
        name = hashlib.sha256(_joined(store, tokens, timeout)).hexdigest()[:32]
        part = dist.PrefixStore(f"unicomm/{name}", store)
        part.set(arrivals[rank], "1")
        return bool(part.check(arrivals))

    if not wait_until(have_all_arrived, seconds(timeout)):
        _raise_for_late_ranks(part, arrivals, timeout)
    return part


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
    # The store's own wait would count the time in suspension.
    if not wait_until(lambda: store.check(keys), seconds(timeout)):
        _raise_for_late_ranks(store, keys, timeout)
    return b"".join(store.multi_get(keys))


def _raise_for_late_ranks(store: Any, keys: list[str], timeout: timedelta) -> None:
    if late := [rank for rank, key in enumerate(keys) if not store.check([key])]:
        names = f"rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}"
        raise uc.CommTimeoutError(f"{names} did not join within {seconds(timeout):g} s", late)
