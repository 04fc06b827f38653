"""Groups that make calls on another's behalf, where no user can reach them.

A drop-in process group's are the carriers of the group that `adopt` gives for it, and a sibling is
one of its parent's. They count in that group's statistics, and follow its later settings.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from .._health.stats import Stats
from .owner import CallOwner

#: A group, and the number of each of its ranks in the group that it serves.
_Carrier = tuple[CallOwner, Sequence[int]]

_carriers: WeakKeyDictionary[CallOwner, list[_Carrier]] = WeakKeyDictionary()


def add(served: CallOwner, carrier: CallOwner, ranks: Sequence[int]) -> None:
    _carriers.setdefault(served, []).append((carrier, ranks))


def stats(owner: CallOwner, reset: bool) -> Stats:
    counts, seconds = owner.counts(), [0.0] * owner.monitor.size
    for carrier, ranks in _all_of(owner):
        for op, (calls, nbytes) in carrier.counts().items():
            own_calls, own_bytes = counts.get(op, (0, 0))
            counts[op] = own_calls + calls, own_bytes + nbytes
        for rank, waited in zip(ranks, carrier.monitor.waits.totals(), strict=True):
            seconds[rank] += waited
    return owner.monitor.waits.stats(counts, seconds, reset)


def apply_settings(owner: CallOwner, timeout: float | None, deterministic: bool) -> None:
    """Carriers keep their timeouts, which the other library sets."""
    owner.apply_settings(timeout, deterministic)
    for carrier, _ in _all_of(owner):
        carrier.apply_settings(None, deterministic)


def set_limits(owner: CallOwner, max_sms: int | None, threads: int | None) -> None:
    for carrier, _ in _all_of(owner):
        if not carrier.ended:
            carrier.together("configure", partial(carrier.configure, None, max_sms, threads))


def _all_of(owner: CallOwner) -> Iterator[_Carrier]:
    for carrier, ranks in _carriers.get(owner, ()):
        yield carrier, ranks
        for further, among in _all_of(carrier):
            yield further, [ranks[rank] for rank in among]
