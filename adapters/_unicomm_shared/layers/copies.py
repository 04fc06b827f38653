"""Keeps the copies of an expert alike, in the place of a wrapper that leaves the experts out."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import unicomm as uc
from unicomm.plugin import Tensor

from .toolkit import Toolkit
from .wrappers import Wrapper, groups_of_copies


class Copies:
    """The ranks of a wrapper that hold the same experts."""

    def __init__(self, kit: Toolkit, divider: uc.Group, wrapper: Wrapper) -> None:
        """Collective."""
        self._kit, self.groups = kit, groups_of_copies(kit.gather, divider, wrapper.groups)
        self.followed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._passes: _Passes | None = None
        if wrapper.owner is not None:
            self._passes = _passes.setdefault(wrapper.owner, _Passes(kit, wrapper.is_syncing))
            self._passes.copies[next(_numbers)] = self
            self._passes.watch(leaf for leaf in wrapper.leaves if leaf.requires_grad)

    def share(self, tensor: Tensor, source: int = 0) -> None:
        """Collective. Gives all copies the values of one."""
        values = tensor.detach()
        for group in self.groups:
            uc.broadcast(values, src=source, out=values, group=group)

    def average(self, parameters: Iterable[Tensor]) -> None:
        """Collective. What an earlier pass has averaged stays as it is, so gradients may add up."""
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        for grad in self._gradients(trained) if trained and self.groups else ():
            for group in self.groups:
                uc.all_reduce(grad, op="avg", out=grad, group=group)

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """From now on, the wrapper's backward passes end by averaging their gradients."""
        if self._passes:
            new = {id(p): p for p in parameters if id(p) not in self.followed}
            self.followed.update(new)
            self._passes.watch(new.values())

    def _gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Collective. Those that any copy has. Only a rank that lacks one waits for its device."""
        kit, fw = self._kit, self._kit.namespace
        grads = [*map(kit.gradient, parameters)]
        lacking = [index for index, grad in enumerate(grads) if grad is None]
        holders = fw.ones([len(grads)], dtype=fw.float32, device=parameters[0].device)
        if lacking:
            holders[lacking] = 0
        for group in self.groups:
            holders = uc.all_reduce(holders, group=group)
        counts = holders.tolist() if lacking else []
        for index in lacking:
            if counts[index]:  # else the optimizer must skip it, as in the dense model
                grads[index] = kit.new_gradient(parameters[index])
        return [grad.detach() for grad in grads if grad is not None]

    def __deepcopy__(self, memo: object) -> None:
        """A layer's copy has not met the wrapper."""


class _Passes:
    """The backward passes in which one wrapper reduces. All its ranks run those, whereas only some
    may have used the experts.
    """

    def __init__(self, kit: Toolkit, is_syncing: Callable[[], bool]) -> None:
        self.kit, self.is_syncing = kit, is_syncing
        self.copies: weakref.WeakValueDictionary[int, Copies] = weakref.WeakValueDictionary()
        self._watched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def watch(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._watched:
                self._watched[id(leaf)] = leaf
                # No collector sees what a hook holds.
                self.kit.after_gradient(leaf, functools.partial(_on_gradient, weakref.ref(self)))


_numbers = itertools.count()
_passes: weakref.WeakKeyDictionary[Any, _Passes] = weakref.WeakKeyDictionary()
_due: weakref.WeakSet[_Passes] = weakref.WeakSet()


def _on_gradient(reference: weakref.ref[_Passes]) -> None:
    if (passes := reference()) and passes.is_syncing():
        _due.add(passes)
        passes.kit.after_backward(_average_due)


def _average_due() -> None:
    """In one order on all ranks, which is not the order in which the gradients arrive."""
    due = {number: copies for passes in _due for number, copies in passes.copies.items()}
    _due.clear()
    for number in sorted(due):
        due[number].average(due[number].followed.values())
