"""Fleet's reductions of gradients and its sharded optimizer, over ranks with different experts.

Fleet has groups for experts, but its own code takes all parameters for copies. So the experts are
kept from it, and are reduced and sharded among the ranks that hold the same ones.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import paddle.distributed as dist

from _unicomm_shared.layers import routed
from _unicomm_shared.layers.copies import Copies
from _unicomm_shared.layers.routed import Routed
from _unicomm_shared.layers.wrappers import Wrapper
from unicomm.plugin import Tensor

from . import _private
from ._parts import guarded_part, require_replicas, wrap
from ._toolkit import KIT

NOT_SERVED = (
    "under Fleet its group must be Fleet's get_model_parallel_group(). With mp_degree=1, experts "
    "may also have get_expert_parallel_group() or the sharding group"
)


def _spanned(wrapper: Wrapper, parameters: Sequence[Tensor]) -> list[Routed]:
    """Collective."""
    return routed.spanned_by(KIT, wrapper, parameters) if any(map(guarded_part, parameters)) else []


def _copies(wrapper: Wrapper, layers: Sequence[Routed]) -> dict[int, Copies]:
    """Collective. By the id of each divided parameter."""
    found: dict[int, Copies] = {}
    for layer in layers:
        copies = Copies(KIT, layer.group, wrapper)
        found |= dict.fromkeys(map(id, layer._divided_parameters()), copies)
    return found


def _sharded_experts(optimizer: Any) -> dict[int, Copies]:
    """Collective. The optimizer may be made before the model's wrapper, or without one."""
    wrapper = sharding(optimizer._hcg.get_sharding_parallel_group())
    layers = _spanned(wrapper, optimizer._parameter_list)
    for layer in layers:
        if optimizer._hcg.get_model_parallel_world_size() > 1:
            raise ValueError(layer._message(NOT_SERVED))
        layer._share_batch(wrapper, layer._divided_parameters())
        # Without mp, Fleet's clipping sums only such parameters' norms over the pipeline's stages.
        for parameter in layer._divided_parameters():
            piece = vars(optimizer).get("_slice_params", {}).get(parameter.name, parameter)
            parameter.is_distributed = piece.is_distributed = False
    return _copies(wrapper, layers)


def sharding(group: Any) -> Wrapper:
    """It reduces in the optimizer's step, and never in a backward pass."""
    return Wrapper("Fleet", [group])


def _average(experts: dict[int, Copies], parameters: Sequence[Tensor]) -> list[Tensor]:
    """Averages the experts' gradients among their copies. Returns the other parameters."""
    by_layer: dict[Copies, list[Tensor]] = {}
    for parameter in parameters:
        if id(parameter) in experts:
            by_layer.setdefault(experts[id(parameter)], []).append(parameter)
    for copies, own in by_layer.items():
        copies.average(own)
    return [parameter for parameter in parameters if id(parameter) not in experts]


@wrap(_private.reduce_by_hand)
def _reduce_by_hand(
    original: Any, parameters: Any, comm_group: Any, *args: Any, **kwargs: Any
) -> Any:
    parameters = [*parameters]
    wrapper = Wrapper("fused_allreduce_gradients", [comm_group or dist.get_group(0)])
    for layer in (layers := _spanned(wrapper, parameters)):
        if layer.mean is None:
            problem = (
                f"{wrapper.name} averages the ranks' gradients, and no wrapper has told the layer "
                "so. Pass mean=True"
            )
            raise ValueError(layer._message(problem))
    return original(_average(_copies(wrapper, layers), parameters), comm_group, *args, **kwargs)


@wrap(_private.split_parameters)
def _split_parameters(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """With `split_param`, Fleet shards a parameter over the group that its color names."""
    experts, topology = _sharded_experts(optimizer), optimizer._hcg
    if experts and hasattr(topology, "get_expert_parallel_group"):
        color = {"color": "experts", "group": topology.get_moe_sharding_parallel_group()}
        for parameter in optimizer._parameter_list:
            if id(parameter) in experts:
                vars(parameter).setdefault("color", color)
    return original(optimizer, *args, **kwargs)


@wrap(_private.fused_buffer)
def _fuse(
    original: Any, buffer: Any, id: int, params: Any, comm_group: Any, *args: Any, **kwargs: Any
) -> None:
    _check_fusion(params, comm_group)
    original(buffer, id, params, comm_group, *args, **kwargs)


def _check_fusion(parameters: Sequence[Tensor], group: Any) -> None:
    for part in filter(None, map(guarded_part, parameters)):
        require_replicas(part, "a fused buffer (of tensor_fusion or an overlap option)", group)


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
    if not (experts := _sharded_experts(optimizer)):
        return original(optimizer)
    if optimizer.tensor_fusion or optimizer.comm_overlap:  # some ranks would meet no such buffer
        _check_fusion(parameters, group)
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
