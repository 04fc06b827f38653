"""What a data-parallel wrapper may do with a layer, given the ranks that it spans.

`places` holds each of those ranks' number in the layer's group, with that group's size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import unicomm as uc

from .base import Layer
from .moe import MoE

Places = Sequence[Sequence[int]]


def place(group: uc.Group) -> list[int]:
    return [group.rank, group.size]


def are_replicas(places: Places) -> bool:
    return len({*map(tuple, places)}) == 1


def are_one_group(places: Places) -> bool:
    return sorted(map(tuple, places)) == [(rank, len(places)) for rank in range(len(places))]


def share_batch(layer: Layer, wrapper: str, places: Places) -> None:
    """Prepares a layer for a wrapper whose ranks hold different parts of it, or raises.

    The wrapper must then leave the experts alone. It averages the ranks' losses, where the layer
    sums them, so the layer's gradients are scaled to match.
    """
    if not (isinstance(layer, MoE) and layer.sequence_parallel and are_one_group(places)):
        raise ValueError(refusal(layer, wrapper))
    parameters: Any = layer.parameters()  # type: ignore[attr-defined]
    for parameter in parameters:
        if parameter.requires_grad and not getattr(parameter, "_unicomm_averaged", False):
            parameter.register_hook(lambda grad: grad / len(places))
            parameter._unicomm_averaged = True


def refusal(layer: Layer, wrapper: str) -> str:
    return layer._message(
        f"{wrapper} spans ranks that hold different parts of this layer, and would take them for "
        "copies. Give it a group of the ranks that hold the same part"
        + (", or exactly the layer's group with sequence_parallel=True" * isinstance(layer, MoE))
    )
