"""Makes a unicomm group of the processes that share a torch store."""

from __future__ import annotations

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import unicomm as uc
from unicomm.plugin import NativeGroup

from .._gloo import _holds_store, _TorchNetwork
from .._groups import Described

_MAX_SECONDS = 1e9


def seconds(timeout: timedelta) -> float:
    return min(timeout.total_seconds(), _MAX_SECONDS)


def unused_part(store: Any, rank: int) -> Any:
    """torch gives a destroyed group's name, and so its keys, to the next."""
    return dist.PrefixStore(f"unicomm/{store.add(f'unicomm/uses/{rank}', 1)}", store)


def join(store: Any, rank: int, size: int, world_rank: int, timeout: timedelta) -> uc.Group:
    def all_gather(data: bytes) -> bytes:
        keys = [f"card/{peer}" for peer in range(size)]
        store.set(keys[rank], data)
        try:
            store.wait(keys, timedelta(seconds=seconds(timeout)))
        except RuntimeError:
            if late := [peer for peer, key in enumerate(keys) if not store.check([key])]:
                names = f"rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}"
                message = f"{names} did not join within {seconds(timeout):g} s"
                raise uc.CommTimeoutError(message, late) from None
        return b"".join(store.multi_get(keys))

    network = functools.partial(_TorchNetwork, rank, _holds_store(world_rank), store.clone)
    native = Described(NativeGroup(object(), rank, size, all_gather, network))
    try:
        return uc.adopt(native, timeout=seconds(timeout))
    finally:
        del native.description  # adopt keeps its argument for ever, and a store holds a port
