"""Keeps a parameter that dense modules share as one parameter of their parallel layers."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unicomm.plugin import Tensor

if TYPE_CHECKING:
    from .base import Layer


@dataclass
class _Source:
    """A parameter of a dense module, and what a layer has made of it."""

    dense: weakref.ref[Any]
    whole: weakref.ref[Tensor]
    was_trained: bool
    #: Which rank holds what of it. Layers can share it only if they agree on this.
    place: object
    #: None if this rank holds none of it.
    own: weakref.ref[Tensor] | None
    is_copied_again: bool = False

    def parts_from(self, other: _Source) -> bool:
        # An object has one plain weak reference, which still identifies it once it is gone.
        return self.was_trained and self.whole is other.whole and self.own is not other.own


#: For each layer that `from_dense` has made, by the ids of the dense parameters.
_sources: weakref.WeakKeyDictionary[Layer, dict[int, _Source]] = weakref.WeakKeyDictionary()


def part_of(layer: Layer, dense: Any, name: str) -> Tensor:
    """The layer's part of a parameter of `dense`: a new one, or that of a layer tied to it."""
    if (whole := getattr(dense, name)) is None:
        return None
    cut = layer._cuts().get(name)
    own = _shared(layer, dense, whole, cut)
    if own is None:
        own = layer._kit.copy_parameter(whole, cut.where if cut else (slice(None),))
    _note(layer, dense, whole, cut, own)
    return own


def copies_of(layer: Layer, dense: Any, modules: Iterable[tuple[Any, int | None]]) -> list[Any]:
    """This rank's copies of submodules. Each comes with the rank that gets it, or None for all."""
    copies = []
    for module, rank in modules:
        wholes, memo = [*module.parameters()], dict[int, Any]()
        for whole in wholes:
            if whole.requires_grad and (own := _shared(layer, dense, whole, rank)) is not None:
                memo[id(whole)] = own
        if rank in (None, layer.group.rank):
            copies.append(copy.deepcopy(module, memo))
        for whole in wholes:
            _note(layer, dense, whole, rank, memo.get(id(whole)))
    return copies


def require_none_lost(layer: Layer) -> None:
    """In a forward pass, where the rest of the model can be seen."""
    at_risk = {
        key: source
        for key, source in _sources.get(layer, {}).items()
        if source.is_copied_again or source.whole() is not None
    }
    for module in layer._running_model() if at_risk and _trains(layer) else ():
        for name, parameter in module._parameters.items():
            whole = at_risk[id(parameter)].whole() if id(parameter) in at_risk else None
            if whole is not None and whole.requires_grad:
                problem = (
                    f"its {name} was tied to that of a {type(module).__name__}, which is still "
                    "whole, so the two would part. Divide that too, freeze it, or give it a copy"
                )
                raise RuntimeError(layer._message(problem))
        for key, theirs in _sources.get(module, {}).items():
            if key in at_risk and at_risk[key].parts_from(theirs) and _trains(module):
                problem = (
                    f"it and a {type(module).__name__} in the same model come from one dense "
                    "module, and would train apart. To share it, call from_dense once and put "
                    "that layer in both places. Otherwise give from_dense a copy.deepcopy"
                )
                raise RuntimeError(layer._message(problem))


def _trains(layer: Any) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters())


def _note(layer: Layer, dense: Any, whole: Tensor, place: object, own: Tensor | None) -> None:
    kept = None if own is None else weakref.ref(own)
    _sources.setdefault(layer, {})[id(whole)] = _Source(
        weakref.ref(dense), weakref.ref(whole), whole.requires_grad, (layer.group, place), kept
    )


def _shared(layer: Layer, dense: Any, whole: Tensor, place: object) -> Tensor | None:
    """What an earlier layer has made of the parameter, if that came from another module."""
    sharers = {
        other: source
        for other, sources in _sources.items()
        if (source := sources.get(id(whole)))
        and source.whole() is whole
        and not source.is_copied_again
    }
    if any(source.dense() is dense for source in sharers.values()):  # a second copy of the model
        for source in sharers.values():
            source.is_copied_again = True
        return None
    for other, source in sharers.items():
        if source.place != (layer.group, place):
            problem = (
                f"dense shares a parameter with the source of a {type(other).__name__} that "
                "divides it differently. Divide both alike, or give one a copy of it first"
            )
            raise ValueError(layer._message(problem))
        return source.own() if source.own else None
    return None
