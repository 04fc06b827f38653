"""Makes a unicomm group of the processes that share Paddle's store."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import paddle

import unicomm as uc
from _unicomm_shared.process_group import Communicator
from unicomm.plugin import NativeGroup, await_ranks

from .._gloo import launched
from .._groups import Described, carrier_of, when_destroyed
from .._private import groups_by_id
from .toolkit import TOOLKIT


def join(store: Any, rank: int, ranks: list[int], group_id: int) -> Communicator:
    """`ranks` are the group's, by their numbers in the job."""
    seconds = paddle.distributed.ParallelEnv().pg_timeout / 1000
    exchange = functools.partial(
        _all_gather, store, f"unicomm/group/{group_id}", rank, ranks, seconds
    )
    native = NativeGroup(object(), rank, len(ranks), exchange, functools.partial(launched, rank))
    communicator = Communicator(uc.adopt(Described(native), timeout=seconds), TOOLKIT, seconds)
    when_destroyed(group_id, communicator.shutdown)
    return communicator


def _all_gather(
    store: Any, name: str, rank: int, ranks: list[int], seconds: float, data: bytes
) -> bytes:
    if store.add(f"{name}/{rank}/claims", 1) > 1:
        raise ValueError(
            f"new_group: another process is rank {rank} of a group with this id. "
            "Every process must make every new_group call, in the same order."
        )
    store.set(f"{name}/{rank}", data)
    store.add(f"{name}/{rank}/posted", 1)
    posted: set[int] = set()

    def absent() -> Iterator[int]:
        for peer, number in enumerate(ranks):
            if peer in posted or store.add(f"{name}/{peer}/posted", 0):
                posted.add(peer)
            else:
                yield number

    # The store's own wait names nobody, and no signal ends it.
    world = groups_by_id.current.get(0)
    await_ranks(world and carrier_of(world), absent, seconds)
    return b"".join(bytes(store.get(f"{name}/{peer}")) for peer in range(len(ranks)))
