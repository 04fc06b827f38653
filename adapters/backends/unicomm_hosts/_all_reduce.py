"""All-reduce through each host's memory first, so that a host sends its data once.

The host's ranks reduce a share each. The owners of one share, one on each host, reduce it among
themselves. Then the host gathers the shares. A long message goes in chunks, and the steps within a
host run while the chunk between them crosses the network.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from unicomm.plugin import Call, Runner, Spec

from ._transfers import Wired, memory

#: Each transfer costs a few wake-ups of the other library's threads, so chunks are long. But glibc
#: would fault in new pages for the room of a larger share.
_CHUNK_BYTES, _MAX_SHARE_BYTES = 16 << 20, 8 << 20
_MIN_SHARE_BYTES = 1 << 20  # a smaller one gains less than its own transfer costs
#: Up to this, every host sends its whole share to every other, which saves a round trip.
_ONE_SHOT_BYTES_SENT = 32 << 10


class _Room(NamedTuple):
    share: Any
    #: A row for each owner's part of what this rank reduces. `share` may be one of them.
    parts: Any = None


#: Reduces a share in place, and calls its second argument while it waits.
_Across = Callable[[_Room, Callable[[], None]], None]


def declines(call: Call) -> str | None:
    if call.on_host() is None:
        return "no backend connects the ranks of a host"
    if call.deterministic and "float" in call.inputs[0].dtype.name:
        return "the group is deterministic, and this sums each host's ranks first"
    if call.params["op"] == "avg" and len(set(Counter(call.hosts).values())) > 1:
        return "the hosts have different numbers of ranks, so their averages weigh differently"
    return None


def by_host(call: Call, wired: Wired) -> Runner:
    framework, (x,) = call.framework, call.inputs
    longest = min(_CHUNK_BYTES, _MAX_SHARE_BYTES * min(Counter(call.hosts).values()))
    lengths = _even(x.numel, max(1, -(-x.nbytes // longest)))
    steps = {length: _Steps(call, wired, x.like([length])) for length in sorted(set(lengths))}
    ends = pairwise(accumulate(lengths, initial=0))
    chunks = [(steps[end - start], slice(start, end)) for start, end in ends]

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        source, target = (framework.reshape(tensor, [x.numel]) for tensor in (*inputs, *outputs))
        rooms: dict[int, _Room] = {}

        def around(index: int) -> None:
            if index > 0:
                step, part = chunks[index - 1]
                step.gather([rooms.pop(index - 1).share], [target[part] if x.numel else target])
            if index + 1 < len(chunks):
                step, part = chunks[index + 1]
                room = rooms[index + 1] = step.new_room()
                step.scatter([source[part] if x.numel else source], [room.share])

        around(-1)
        for index, (step, _) in enumerate(chunks):
            step.across(rooms[index], partial(around, index))
        around(len(chunks))

    return run


class _Steps:
    """For a chunk of one length."""

    def __init__(self, call: Call, wired: Wired, flat: Spec) -> None:
        host = call.on_host()
        assert host
        members: dict[int, list[int]] = {}
        for rank, first in enumerate(call.hosts):
            members.setdefault(first, []).append(rank)
        shares = max(1, min(flat.nbytes // _MIN_SHARE_BYTES, *map(len, members.values())))
        sizes = (*_even(flat.numel, shares), *[0] * (host.size - shares))
        share = flat.like([sizes[host.rank]])
        self.scatter = host.step(
            "reduce_scatter", [flat], [share], dim=0, sizes=sizes, **call.params
        )
        self.gather = host.step("all_gather", [share], [flat], dim=0, sizes=sizes)
        self.new_room: Callable[[], _Room] = lambda: _Room(call.framework.empty(share))
        self.across: _Across = lambda room, meanwhile: meanwhile()
        if host.rank < shares:
            owners = [ranks[host.rank] for ranks in members.values()]
            self.new_room, self.across = _among(call, wired, owners, share)


def _among(
    call: Call, wired: Wired, owners: list[int], share: Spec
) -> tuple[Callable[[], _Room], _Across]:
    """An all-reduce in place, straight over the wire."""
    kernels, itemsize, me = call.kernels, share.dtype.itemsize, owners.index(call.rank)
    one_shot = len(owners) == 2 or share.nbytes * (len(owners) - 1) <= _ONE_SHOT_BYTES_SENT
    if one_shot:
        bounds = [(0, share.numel)] * len(owners)
    else:
        ends = [*accumulate(_even(share.numel, len(owners)), initial=0)]
        bounds = [*pairwise(ends)]
    start, end = bounds[me]
    stack, row = share.like([len(owners), end - start]), (end - start) * itemsize
    others = [(index, owner) for index, owner in enumerate(owners) if index != me]

    def new_room() -> _Room:
        parts = call.framework.empty(stack)
        return _Room(parts[me] if one_shot and row else call.framework.empty(share), parts)

    def reduce(room: _Room, meanwhile: Callable[[], None]) -> None:
        mine, parts = room
        whole, rows = memory(call, mine, share.nbytes), memory(call, parts, stack.nbytes)
        pieces = [whole[first * itemsize : last * itemsize] for first, last in bounds]
        theirs = {owner: [pieces[index]] for index, owner in others}

        def keep_own() -> None:
            if not one_shot:
                rows[me * row : (me + 1) * row] = pieces[me]
            meanwhile()

        arrivals = {owner: [rows[index * row : (index + 1) * row]] for index, owner in others}
        wired.wire.exchange(theirs, arrivals, (mine, parts), keep_own)
        if row:
            kernels.reduce(parts, call.params["op"], mine if one_shot else mine[start:end])
        if not one_shot:
            wired.wire.exchange({owner: [pieces[me]] for _, owner in others}, theirs, mine)

    return new_room, reduce


def _even(total: int, parts: int) -> list[int]:
    return [(total + part) // parts for part in range(parts)]
