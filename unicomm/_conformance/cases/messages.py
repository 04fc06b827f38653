"""Send and receive. On a device a send waits for its receive, so no test relies on buffering."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import unicomm as uc

from ..case import case
from ..dense import Array
from ..rank import Rank
from ..tensors import LAYOUTS, random_bits


def deliver(
    me: Rank, message: Array, src: int, dst: int, sent: str = "dense", received: str = "dense"
) -> None:
    if me.rank == src:
        x = me.tensor(message, sent)
        assert uc.send(x, dst, group=me.group) is None  # type: ignore[func-returns-value]
        me.assert_same(x, message)
    if me.rank == dst:
        out = me.tensor(np.zeros_like(message), received)
        assert uc.recv(out, src, group=me.group) is out
        me.assert_same(out, message)


@case(sizes=[2])
def every_size_in_both_directions(me: Rank) -> None:
    for shape in ([], [0], [1], [131_072], [900_001], [3]):
        deliver(me, me.random(shape), 0, 1)
        deliver(me, me.random(shape), 1, 0)


@case(sizes=[2])
def dtypes_and_layouts(me: Rank) -> None:
    for index, dtype in enumerate(["bool", "bfloat16", "int64", "complex64"]):
        deliver(me, random_bits(me.rng, [5, 7], dtype), 1, 0, LAYOUTS[index], LAYOUTS[index - 1])


@case(sizes=[3, 4])
def a_ring_between_collectives(me: Rank) -> None:
    for _ in range(2):
        for src in range(me.size):
            deliver(me, me.random([1000]), src, (src + 1) % me.size)
        me.assert_same(uc.all_reduce(me.tensor([1]), group=me.group), [me.size])


@case(sizes=[2])
def messages_keep_their_order(me: Rank) -> None:
    messages = [me.random([9]) for _ in range(12)]
    tensors = [me.tensor(m if me.rank == 0 else np.zeros_like(m)) for m in messages]
    for tensor in tensors:
        (uc.recv if me.rank else uc.send)(tensor, 1 - me.rank, group=me.group)
    for tensor, message in zip(tensors, messages, strict=True):
        me.assert_same(tensor, message)


@case(cpu_only=True, sizes=[2])
def one_thread_sends_while_another_receives(me: Rank) -> None:
    parts, peer = me.each([900_001]), 1 - me.rank
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(uc.send, me.mine(parts), peer, group=me.group)
        me.assert_same(uc.recv(me.mine(parts), peer, group=me.group), parts[peer])
        sending.result()
