"""Fleet's reductions of gradients and its sharded optimizer, over ranks with different experts.

Fleet has groups for experts, but its own code takes all parameters for copies. So the experts are
kept from it, and are reduced and sharded among the ranks that hold the same ones.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import paddle.distributed as dist

from _unicomm_shared.layers import routed, wrappers
from _unicomm_shared.layers.wrappers import Copies, Wrapper
from unicomm.plugin import Tensor

from . import _private
from ._parts import guarded_part, wrap
from ._toolkit import KIT


def _experts_among(tool: str, parameters: Sequence[Tensor], group: Any) -> dict[int, Copies]:
    """Collective. By id, those of which the group's ranks hold different ones."""
    if not any(map(guarded_part, parameters)):
        return {}
    wrapper, found = Wrapper(tool, [group or dist.get_group(0)]), {}
    for layer in routed.spanned_by(KIT, wrapper, parameters):
        if layer.mean is None:
            problem = (
                f"{tool} averages the ranks' gradients, and no wrapper has told the layer so. "
                "Pass mean=True, or first wrap the model with fleet.distributed_model"
            )
            raise ValueError(layer._message(problem))
        copies = Copies(KIT, layer.group, wrapper)
        found |= dict.fromkeys(map(id, layer._divided_parameters()), copies)
    return found


def _average(experts: dict[int, Copies], parameters: Sequence[Tensor]) -> list[Tensor]:
    """Averages the experts' gradients among their copies. Returns the other parameters."""
    for parameter in parameters:
        if id(parameter) in experts:
            experts[id(parameter)].average(parameter)
    return [parameter for parameter in parameters if id(parameter) not in experts]


@wrap(_private.reduce_by_hand)
def _reduce_by_hand(
    original: Any, parameters: Any, comm_group: Any, *args: Any, **kwargs: Any
) -> Any:
    parameters = [*parameters]
    experts = _experts_among("fused_allreduce_gradients", parameters, comm_group)
    return original(_average(experts, parameters), comm_group, *args, **kwargs)


@wrap(_private.fused_buffer)
def _fuse(
    original: Any, buffer: Any, id: int, params: Any, comm_group: Any, *args: Any, **kwargs: Any
) -> None:
    for part in filter(None, map(guarded_part, params)):
        tool = "a fused buffer (of tensor_fusion, split_param or an overlap option)"
        wrappers.require_replicas(KIT.gather, part, tool, comm_group or dist.get_group(0))
    original(buffer, id, params, comm_group, *args, **kwargs)


class _Shards:
    """Who keeps the optimizer's state: for an expert, one of its copies."""

    def __init__(self, parameters: Sequence[Tensor], experts: dict[int, Copies]) -> None:
        self.experts, self.dense = experts, dict[int, list[Tensor]]()
        #: Each expert's parameter, with its keeper's number among the copies.
        self.keepers: list[tuple[Tensor, int]] = []
        largest_first = sorted(parameters, key=lambda parameter: -parameter.size)
        for turn, parameter in enumerate(p for p in largest_first if id(p) in experts):
            self.keepers.append((parameter, turn % self.place(parameter)[1]))

    def place(self, parameter: Tensor) -> tuple[int, int]:
        """This rank's number among the copies, and their count."""
        return next(((g.rank, g.size) for g in self.experts[id(parameter)].groups), (0, 1))


@wrap(_private.partition)
def _partition(original: Any, optimizer: Any) -> Any:
    parameters, group = optimizer._parameter_list, optimizer._hcg.get_sharding_parallel_group()
    experts = _experts_among("Fleet's sharding", parameters, group)
    if not experts:
        return original(optimizer)
    shards = optimizer._unicomm_shards = _Shards(parameters, experts)
    dense = [parameter for parameter in parameters if id(parameter) not in experts]
    shards.dense = original(
        types.SimpleNamespace(_parameter_list=dense, _sharding_world_size=group.nranks)
    )
    # Fleet steps and clips what stands under this rank, so any other serves for the rest.
    by_rank = {rank: [*own] for rank, own in shards.dense.items()}
    for parameter, keeper in shards.keepers:
        is_kept = keeper == shards.place(parameter)[0]
        by_rank[group.rank if is_kept else (group.rank + 1) % group.nranks].append(parameter)
    return by_rank


@wrap(_private.reduce_to_shards)
def _reduce_to_shards(original: Any, optimizer: Any, parameter_list: Any, hcg: Any) -> Any:
    if shards := vars(optimizer).get("_unicomm_shards"):
        parameter_list = _average(shards.experts, parameter_list)
    return original(optimizer, parameter_list, hcg)


@wrap(_private.share_shards)
def _share_shards(original: Any, optimizer: Any) -> None:
    if not (shards := vars(optimizer).get("_unicomm_shards")):
        return original(optimizer)  # type: ignore[no-any-return]
    by_rank, optimizer._rank2params = optimizer._rank2params, shards.dense
    try:
        original(optimizer)
    finally:
        optimizer._rank2params = by_rank
    for parameter, keeper in shards.keepers:
        if parameter.trainable:
            shards.experts[id(parameter)].share(parameter, keeper)
