"""Keeps a parameter that dense modules share as one parameter of their parallel layers."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from unicomm.plugin import Tensor

if TYPE_CHECKING:
    from .base import Layer


class _Source(NamedTuple):
    """A parameter of a dense module, and what a layer has made of it."""

    dense: weakref.ref[Any]
    whole: weakref.ref[Tensor]
    #: Which rank holds what of it. Layers can share it only if they agree on this.
    place: object
    #: None if this rank holds none of it.
    own: weakref.ref[Tensor] | None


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
    sources = _sources.get(layer, {})
    trained = {key for key, s in sources.items() if getattr(s.whole(), "requires_grad", False)}
    modules = layer._running_model() if trained else []
    running = {*map(id, modules)}
    for module in modules:
        for name, parameter in module._parameters.items():
            if id(parameter) in trained and id(sources[id(parameter)].dense()) not in running:
                problem = (
                    f"its {name} was tied to that of a {type(module).__name__}, which is still "
                    "whole, so the two would part. Divide that too, or give it a copy"
                )
                raise RuntimeError(layer._message(problem))


def _note(layer: Layer, dense: Any, whole: Tensor, place: object, own: Tensor | None) -> None:
    kept = None if own is None else weakref.ref(own)
    source = _Source(weakref.ref(dense), weakref.ref(whole), (layer.group, place), kept)
    _sources.setdefault(layer, {})[id(whole)] = source


def _shared(layer: Layer, dense: Any, whole: Tensor, place: object) -> Tensor | None:
    """What an earlier layer has made of the parameter, if that came from another module."""
    sharers = {
        other: source
        for other, sources in _sources.items()
        if (source := sources.get(id(whole))) and source.whole() is whole
    }
    if any(source.dense() is dense for source in sharers.values()):  # a second copy of the model
        while sharers:
            del _sources[sharers.popitem()[0]][id(whole)]
    for other, source in sharers.items():
        if source.place != (layer.group, place):
            problem = (
                f"dense shares a parameter with the source of a {type(other).__name__} that "
                "divides it differently. Divide both alike, or give one a copy of it first"
            )
            raise ValueError(layer._message(problem))
        return source.own() if source.own else None
    return None
