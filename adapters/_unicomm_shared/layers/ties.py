"""Keeps a weight that dense modules share as one weight of their parallel layers."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from unicomm.plugin import Tensor

if TYPE_CHECKING:
    from .base import Sliced

#: The dense module of each layer that `from_dense` has made, and that module's weight.
_origins: weakref.WeakKeyDictionary[Sliced, tuple[weakref.ref[Any], weakref.ref[Tensor]]]
_origins = weakref.WeakKeyDictionary()


def slice_of(layer: Sliced, dense: Any) -> Tensor:
    """The layer's part of `dense.weight`: a new parameter, or that of a layer tied to it."""
    sharers = [other for other, (_, weight) in _origins.items() if weight() is dense.weight]
    if any(_origins[other][0]() is dense for other in sharers):  # a second copy of the model begins
        while sharers:
            del _origins[sharers.pop()]
    if sharers and (sharers[0].group, sharers[0]._cut) != (layer.group, layer._cut):
        problem = (
            f"dense shares its weight with the source of a {type(sharers[0]).__name__} that "
            "divides it differently. Divide both alike, or give one a copy of the weight first"
        )
        raise ValueError(layer._message(problem))
    _origins[layer] = weakref.ref(dense), weakref.ref(dense.weight)
    if sharers:
        return sharers[0].weight
    return layer._kit.copy_parameter(dense.weight, layer._cut.where)


def require_none_lost(layer: Sliced) -> None:
    """In a forward pass, where the rest of the model can be seen."""
    dense, weight = (
        (reference() for reference in _origins[layer]) if layer in _origins else [None] * 2
    )
    if weight is None or not weight.requires_grad:
        return
    modules = layer._running_model()
    holders = [m for m in modules if any(p is weight for p in m._parameters.values())]
    if holders and all(holder is not dense for holder in holders):
        problem = (
            f"its weight was tied to that of a {type(holders[0]).__name__}, which is still whole, "
            "so the two would part. Divide that too, or give it a copy of the weight"
        )
        raise RuntimeError(layer._message(problem))
