"""Ops that are started and waited for later. A backend may meet another thread or stream here."""

from __future__ import annotations

import numpy as np

import unicomm as uc

from ..case import case
from ..rank import Rank


@case(sizes=[2], any_size=True)
def started_and_direct_calls_keep_their_order(me: Rank) -> None:
    parts = [me.each([1000]) for _ in range(3)]
    first = uc.start(uc.all_reduce, me.mine(parts[0]), group=me.group)
    gathered = uc.all_gather(me.mine(parts[1]), group=me.group)
    out = me.mine(parts[2], "stepped")
    last = uc.start(uc.broadcast, out, out=out, group=me.group)
    assert last.wait() is out
    me.assert_same(out, parts[2][0])
    me.assert_same(gathered, np.concatenate(parts[1]))
    me.assert_close(first.wait(), np.sum(parts[0], 0))
    assert first.wait() is first.wait()


@case(sizes=[2], any_size=True, frameworks=("torch", "paddle"))
def one_rank_starts_what_the_others_call(me: Rank) -> None:
    """The two backward calls look alike, so only their values show whether they pair."""
    x, y = (me.tensor(np.ones(4, np.float32), grad=True) for _ in range(2))
    if me.rank == 0:
        work = uc.start(uc.all_reduce, x, group=me.group)
        second = uc.all_reduce(y, group=me.group)
        first = work.wait()
    else:
        first, second = (uc.all_reduce(tensor, group=me.group) for tensor in (x, y))
    (first * 2 + second * 5).sum().backward()
    me.assert_close(x.grad, np.full(4, 2 * me.size))
    me.assert_close(y.grad, np.full(4, 5 * me.size))


@case(sizes=[2])
def started_messages_keep_their_order(me: Rank) -> None:
    messages = [me.random([9]) for _ in range(3)]
    tensors = [me.tensor(m if me.rank == 0 else np.zeros_like(m)) for m in messages]
    op, peer = uc.recv if me.rank else uc.send, 1 - me.rank
    first = uc.start(op, tensors[0], peer, group=me.group)
    op(tensors[1], peer, group=me.group)
    uc.start(op, tensors[2], peer, group=me.group).wait()
    first.wait()
    for tensor, message in zip(tensors, messages, strict=True):
        me.assert_same(tensor, message)
