"""Meets DistributedDataParallel before it copies rank 0's parameters over the layers'."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import unicomm as uc
from _unicomm_shared.layers import wrappers
from _unicomm_shared.layers.base import Layer


def follow_wrappers(layers: Iterable[Layer]) -> None:
    """The wrapper knows its group by the time that it takes the model as its submodule."""

    def on_submodule(parent: Any, name: str, child: Any) -> None:
        if name == "module" and isinstance(parent, DistributedDataParallel):
            _prepare(parent, child, layers)

    torch.nn.modules.module.register_module_module_registration_hook(on_submodule)


def _prepare(wrapper: Any, model: Any, layers: Iterable[Any]) -> None:
    # By parameter, as `replicate` wraps a bare list of them.
    names = {id(tensor): name for name, tensor in model.named_parameters()}
    layer_of = {
        id(tensor): layer
        for layer in layers
        for tensor in layer._divided_parameters()
        if id(tensor) in names and names[id(tensor)] not in wrapper.parameters_to_ignore
    }
    held = dict.fromkeys(layer_of[key] for key in names if key in layer_of)  # in the model's order
    places: dict[uc.Group, wrappers.Places] = {}
    for layer in held:
        if layer.group not in places:
            places[layer.group] = _gather(wrapper, wrappers.place(layer.group))
        if not wrappers.are_replicas(places[layer.group]):
            wrappers.share_batch(layer, "DistributedDataParallel", places[layer.group])
            _ignore(wrapper, model, layer.experts)


def _gather(wrapper: Any, values: list[int]) -> list[list[int]]:
    mine = torch.tensor(values, device=wrapper._module_parameters[0].device)
    everyone = [torch.empty_like(mine) for _ in range(wrapper.process_group.size())]
    dist.all_gather(everyone, mine, group=wrapper.process_group)
    return [part.tolist() for part in everyone]


def _ignore(wrapper: Any, model: Any, experts: Any) -> None:
    ids = {*map(id, experts.parameters()), *map(id, experts.buffers())}
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    for name in (name for name, tensor in tensors if id(tensor) in ids):
        # Its reducer puts a dot before the names of the model's own parameters.
        wrapper.parameters_to_ignore.update([name] if "." in name else [name, f".{name}"])
    wrapper._module_parameters = [p for p in wrapper._module_parameters if id(p) not in ids]
