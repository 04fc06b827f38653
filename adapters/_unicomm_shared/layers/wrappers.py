"""How the ranks of a data-parallel wrapper lie in a layer's group, and what follows from that."""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import unicomm as uc
from unicomm.plugin import Tensor

#: `Toolkit.gather`
Gather = Callable[[list[int], Any], list[list[int]]]


class Wrapper(NamedTuple):
    name: str
    #: The framework's groups over which it reduces: one for each dim of a mesh.
    groups: Sequence[Any]
    #: The ids of the parameters whose gradients it reduces.
    reduced: Collection[int] = ()
    #: False while it only accumulates gradients.
    is_syncing: Callable[[], bool] = lambda: True
    #: False if the program has given it a divisor of its own.
    averages: bool = True
    #: The framework's object, if it reduces in backward passes, and the leaves that those reach.
    owner: Any = None
    leaves: Sequence[Tensor] = ()


class _Overlap:
    """Of one framework group with one layer's group."""

    def __init__(self, gather: Gather, divider: uc.Group, native: Any) -> None:
        holders = collections.Counter(map(tuple, gather([divider.rank, divider.size], native)))
        is_even = len({*holders.values()}) == 1 and {size for _, size in holders} == {divider.size}
        #: How many different parts the framework group's ranks hold, or 0 if they are lopsided.
        self.parts = len(holders) if is_even else 0
        self.has_copies = max(holders.values()) > 1
        self.copies: uc.Group | None = None


# Each is found once, as ranks may hold different numbers of layers within their experts.
_overlaps: weakref.WeakKeyDictionary[Any, dict[uc.Group, _Overlap]] = weakref.WeakKeyDictionary()


def _overlap(gather: Gather, divider: uc.Group, native: Any) -> _Overlap:
    known = _overlaps.setdefault(native, {})
    if divider not in known:
        known[divider] = _Overlap(gather, divider, native)
    return known[divider]


def count_parts(gather: Gather, divider: uc.Group, groups: Sequence[Any]) -> int:
    """Collective. 1 if their ranks are replicas, and `divider.size` if they hold every part."""
    return math.prod(_overlap(gather, divider, native).parts for native in groups)


def has_copies(gather: Gather, divider: uc.Group, groups: Sequence[Any]) -> bool:
    """Collective. Whether several of their ranks hold each part."""
    return any(_overlap(gather, divider, native).has_copies for native in groups)


def groups_of_copies(gather: Gather, divider: uc.Group, groups: Sequence[Any]) -> list[uc.Group]:
    """Collective. Of those of their ranks that hold this rank's part."""
    found = []
    for native in groups:
        if (overlap := _overlap(gather, divider, native)).has_copies:
            overlap.copies = overlap.copies or uc.adopt(native).split(divider.rank)
            assert overlap.copies is not None
            found.append(overlap.copies)
    return found


def refusal(layer: str, wrapper: str, way: str = "") -> ValueError:
    return ValueError(
        f"{layer}: {wrapper} spans ranks that hold different parts of this layer, and would take "
        f"them for copies. {way or 'Give it a group of the ranks that hold the same part'}"
    )
