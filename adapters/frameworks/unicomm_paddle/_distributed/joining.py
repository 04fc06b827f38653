"""Makes a unicomm group of the processes that share Paddle's store."""

from __future__ import annotations

import functools
from typing import Any

import paddle

import unicomm as uc
from _unicomm_shared.process_group import Communicator
from unicomm.plugin import NativeGroup, wait_until

from .._gloo import launched
from .._groups import Described, when_destroyed
from .toolkit import TOOLKIT


def join(store: Any, rank: int, size: int, group_id: int) -> Communicator:
    seconds = paddle.distributed.ParallelEnv().pg_timeout / 1000
    exchange = functools.partial(
        _all_gather, store, f"unicomm/group/{group_id}", rank, size, seconds
    )
    native = NativeGroup(object(), rank, size, exchange, functools.partial(launched, rank))
    communicator = Communicator(uc.adopt(Described(native), timeout=seconds), TOOLKIT, seconds)
    when_destroyed(group_id, communicator.shutdown)
    return communicator


def _all_gather(store: Any, name: str, rank: int, size: int, seconds: float, data: bytes) -> bytes:
    if store.add(f"{name}/{rank}/claims", 1) > 1:
        raise ValueError(
            f"new_group: another process is rank {rank} of a group with this id. "
            "Every process must make every new_group call, in the same order."
        )
    store.set(f"{name}/{rank}", data)
    store.add(f"{name}/{rank}/posted", 1)
    late = [*range(size)]

    def have_all_posted() -> bool:
        late[:] = [peer for peer in late if not store.add(f"{name}/{peer}/posted", 0)]
        return not late

    # The store's own wait names nobody, and no signal ends it.
    if not wait_until(have_all_posted, seconds):
        message = f"the ranks {late} of a new group did not join within {seconds:g} s"
        raise uc.CommTimeoutError(message, late)
    return b"".join(bytes(store.get(f"{name}/{peer}")) for peer in range(size))
