from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from unicomm.plugin import NativeGroup

from ._gloo import PaddleNetwork


def describe(native: Any) -> NativeGroup | None:
    if not isinstance(native, Group):
        return None
    ranks = list(native.ranks)  # `native.rank` is -1 in a group of one
    if dist.get_rank() not in ranks:
        raise ValueError(f"adopt: rank {dist.get_rank()} is not in the Paddle group of {ranks}")

    def all_gather(data: bytes) -> bytes:
        everyone: list[Any] = []
        dist.all_gather(everyone, paddle.to_tensor(list(data), dtype="uint8"), group=native)
        return b"".join(bytes(part.tolist()) for part in everyone)

    rank = ranks.index(dist.get_rank())
    return NativeGroup(native, rank, len(ranks), all_gather, lambda: PaddleNetwork(rank))
