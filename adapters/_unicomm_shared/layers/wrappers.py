"""How the ranks of a data-parallel wrapper lie in a layer's group, and what follows from that."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import unicomm as uc
from unicomm.plugin import Tensor

if TYPE_CHECKING:
    from .toolkit import Toolkit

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


def refusal(layer: str, wrapper: str, way: str = "") -> ValueError:
    return ValueError(
        f"{layer}: {wrapper} spans ranks that hold different parts of this layer, and would take "
        f"them for copies. {way or 'Give it a group of the ranks that hold the same part'}"
    )


class Copies:
    """The ranks of a wrapper that hold the same experts. It leaves those out, so this stands in."""

    def __init__(self, kit: Toolkit, divider: uc.Group, wrapper: Wrapper) -> None:
        """Collective."""
        self._kit, self.is_syncing, self.groups = kit, wrapper.is_syncing, list[uc.Group]()
        self._number = next(_numbers)
        self._followed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        for native in wrapper.groups:
            if (overlap := _overlap(kit.gather, divider, native)).has_copies:
                overlap.copies = overlap.copies or uc.adopt(native).split(divider.rank)
                assert overlap.copies is not None
                self.groups.append(overlap.copies)

    def share(self, tensor: Tensor, source: int = 0) -> None:
        """Collective. Gives all copies the values of one."""
        values = tensor.detach()
        for group in self.groups:
            uc.broadcast(values, src=source, out=values, group=group)

    def average(self, parameter: Tensor) -> None:
        """Collective. What an earlier pass has averaged stays as it is, so gradients may add up."""
        if (grad := self._kit.gradient(parameter)) is not None:
            grad = grad.detach()
            for group in self.groups:
                uc.all_reduce(grad, op="avg", out=grad, group=group)

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """From now on, each backward pass ends by averaging their gradients."""
        for parameter in parameters:
            if id(parameter) not in self._followed:
                self._followed[id(parameter)] = parameter
                # No collector sees what a hook holds.
                hook = functools.partial(_on_gradient, weakref.ref(self))
                self._kit.after_gradient(parameter, hook)

    def __deepcopy__(self, memo: object) -> None:
        """A layer's copy has not met the wrapper."""


_numbers = itertools.count()
#: Those that have new gradients, by number.
_due: weakref.WeakValueDictionary[int, Copies] = weakref.WeakValueDictionary()


def _on_gradient(reference: weakref.ref[Copies]) -> None:
    if (copies := reference()) and copies.is_syncing():
        _due[copies._number] = copies
        copies._kit.after_backward(_average_due)


def _average_due() -> None:
    """In one order on all ranks, which is not the order in which the gradients arrive."""
    for number in sorted(_due):
        copies = _due.pop(number)
        for parameter in copies._followed.values():
            copies.average(parameter)
