"""Meets DistributedDataParallel and FSDP before they take the layers' parameters for copies."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from _unicomm_shared.layers import parts, routed, wrappers
from _unicomm_shared.layers.toolkit import Toolkit
from _unicomm_shared.layers.wrappers import Wrapper
from unicomm.plugin import Tensor

from ._modes import unwatched

#: Those that are modules of their own, in the order in which all ranks have made them.
_wrapper_modules: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


def gather(values: list[int], native: Any) -> list[list[int]]:
    def call() -> list[list[int]]:
        mine = torch.tensor(values, device=dist.distributed_c10d._get_object_coll_device(native))
        everyone = [mine.clone() for _ in range(native.size())]
        dist.all_gather(everyone, mine, group=native)
        return [part.tolist() for part in everyone]

    return unwatched(call)


def wrappers_of(module: Any) -> Iterator[Wrapper]:
    if isinstance(module, DistributedDataParallel):
        yield _describe_ddp(module)
    if "_fsdp_wrapped_module" in module._modules:
        yield _describe_flat_fsdp(module)
    # `replicate` and `fully_shard` leave a module where it is, and file a state beside it.
    if states := sys.modules.get("torch.distributed._composable_state"):
        state = states._get_module_state(module)
        if hasattr(state, "_ddp"):
            yield _describe_ddp(state._ddp)
        one = getattr(state, "_fsdp_param_groups", None) or [
            getattr(state, "_fsdp_param_group", None)
        ]
        for group in filter(None, one):
            reduced = {id(p) for each in group.fsdp_params for p in _forms(each)}
            averages = group.gradient_divide_factor is None
            gathered = [p for each in group.fsdp_params if (p := _forms(each)[1]) is not None]
            yield Wrapper(
                "fully_shard",
                _groups(group),
                reduced,
                averages=averages,
                owner=group,
                leaves=gathered,
            )


def wrapped_around(module: Any) -> list[Any]:
    states = sys.modules.get("torch.distributed._composable_state")
    wrapped = [*_wrapper_modules, *(states._module_state_mapping if states else ())]
    return [outer for outer in wrapped if any(each is module for each in outer.modules())]


def _forms(parameter: Any) -> tuple[Tensor, Tensor | None]:
    return parameter.sharded_param, getattr(parameter, "_unsharded_param", None)


def _groups(holder: Any) -> list[Any]:
    return holder.mesh_info.mesh.get_all_groups()  # type: ignore[no-any-return]


def check_fsdp(part: parts.Part) -> None:
    """While FSDP cuts a parameter. Only its frames show the mesh."""
    holder = next((each for each in parts.selves() if hasattr(each, "mesh_info")), None)
    if holder is None:
        raise part.refusal("this FSDP does not show its ranks", "Use fully_shard")
    if any(wrappers.count_parts(gather, group, _groups(holder)) != 1 for group in part.groups):
        way = (
            "First apply it to this layer alone, with a mesh of the ranks that hold the same part, "
            "or leave the divided parameters out with ignored_params"
        )
        raise wrappers.refusal(part.layer, "fully_shard", way)


def follow_ddp(kit: Toolkit) -> None:
    """The wrapper knows its group by the time that it takes the model as its submodule."""

    def on_submodule(parent: Any, name: str, child: Any) -> None:
        is_ddp = name == "module" and isinstance(parent, DistributedDataParallel)
        if is_ddp or name == "_fsdp_wrapped_module":
            _wrapper_modules[parent] = None
            for layer in (each for each in child.modules() if isinstance(each, routed.Routed)):
                layer._must_look = layer._unverified = True  # it may have been told to ignore them
        if is_ddp:
            _prepare(kit, parent, child)

    torch.nn.modules.module.register_module_module_registration_hook(on_submodule)


def _describe_ddp(ddp: Any) -> Wrapper:
    reference, reduced = weakref.ref(ddp), {*map(id, ddp._module_parameters)}

    def is_syncing() -> bool:
        ddp = reference()  # the forward pass decides, and `no_sync` may hold only one of the two
        return bool(ddp and (ddp.require_backward_grad_sync or ddp.require_forward_param_sync))

    name, leaves = "DistributedDataParallel", ddp._module_parameters
    return Wrapper(name, [ddp.process_group], reduced, is_syncing, owner=ddp, leaves=leaves)


def _describe_flat_fsdp(fsdp: Any) -> Wrapper:
    """It can only have been told to ignore the experts, as flattening them raises."""
    reference, ignored = weakref.ref(fsdp), {*map(id, fsdp._ignored_params)}
    return Wrapper(
        "FullyShardedDataParallel",
        [group for group in (fsdp.process_group, getattr(fsdp, "_inter_node_pg", None)) if group],
        reduced={*map(id, fsdp.parameters())} - ignored,
        is_syncing=lambda: getattr(reference(), "_sync_gradients", False),
        owner=fsdp,
        leaves=fsdp.params,
    )


def _prepare(kit: Toolkit, ddp: Any, model: Any) -> None:
    wrapper = _describe_ddp(ddp)
    # By parameter, as `replicate` wraps a bare list of them.
    for layer in routed.spanned_by(kit, wrapper, ddp._module_parameters):
        _ignore(ddp, model, layer)
        layer._share_batch(wrapper, layer._divided_parameters())


def _ignore(ddp: Any, model: Any, layer: Any) -> None:
    buffers = layer.experts.buffers() if layer._expert_parameters() else ()
    ids = {*map(id, layer._divided_parameters()), *map(id, buffers)}
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    for name in (name for name, tensor in tensors if id(tensor) in ids):
        # Its reducer puts a dot before the names of the model's own parameters.
        ddp.parameters_to_ignore.update([name] if "." in name else [name, f".{name}"])
    ddp._module_parameters = [p for p in ddp._module_parameters if id(p) not in ids]
