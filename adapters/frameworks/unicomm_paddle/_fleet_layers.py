"""Fleet's conventions for the layers: the marks on parameters, its wrappers and its checkpoints."""

from __future__ import annotations

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import paddle
import paddle.distributed as dist

import unicomm as uc
from _unicomm_shared.layers import base, wrappers
from _unicomm_shared.layers.shares import is_under_own_key

from . import _private


def mark(layer: Any) -> None:
    """Sets what Fleet's wrappers and its clipping read."""
    is_divided = layer.group.size > 1
    for name, cut in layer._cuts().items():
        if (parameter := layer._parameters.get(name)) is not None:
            parameter.is_distributed, parameter.split_axis = is_divided, cut.axis
            if is_divided:
                keep_from_plain_checkpoints(parameter, layer.group)
    if is_divided:
        for parameter in layer._expert_parameters().values():
            parameter.is_distributed = parameter.no_sync = True
    for parameter in layer._divided_parameters():  # a parallel layer in an expert has two groups
        inner = getattr(parameter, "_unicomm_groups", ())
        parameter._unicomm_groups = tuple(dict.fromkeys((*inner, layer.group)))


def keep_from_plain_checkpoints(tensor: Any, group: uc.Group) -> None:
    tensor.is_dist = functools.partial(_refuse_plain_checkpoint, group.rank)


def _refuse_plain_checkpoint(rank: int) -> bool:
    """A slice's `is_dist`, which is the one thing that `save_state_dict` asks of a tensor."""
    caller = sys._getframe(1)
    if caller.f_code.co_name == _private.describe_for_checkpoint.name and caller.f_back:
        key = caller.f_back.f_locals.get("key", "")
        if not is_under_own_key(key, rank):
            raise ValueError(
                f"{key} differs between the ranks of a unicomm layer, and save_state_dict would "
                "keep only one. Give it the model's and the optimizer's sharded_state_dict()"
            )
    return False


class FleetLayer(base.Layer, paddle.nn.Layer):  # type: ignore[misc]
    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """For `paddle.distributed.save_state_dict` and `load_state_dict`, at any size."""
        state: dict[str, Any] = super().sharded_state_dict(structured_name_prefix)
        for name, cut in self._cuts().items():
            if weight := state.get(structured_name_prefix + name):
                weight.global_shape = cut.whole_shape(weight.local_shape)
                weight.global_offset = cut.offsets(len(weight.local_shape))
        return state

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> Any:
        if not use_hook:  # `set_state_dict` asks so, and tells a sublayer nothing else
            self._unverified = True
        place = destination, include_sublayers, structured_name_prefix
        return super()._state_dict_impl(*place, include_non_persistable_buffer, use_hook, keep_vars)

    def _obtain_parameters_buffers(self, destination: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Every wrapper asks so for what it will broadcast. Only its frame shows the group."""
        destination = OrderedDict() if destination is None else destination
        own = functools.partial(super()._obtain_parameters_buffers, None, *args, **kwargs)
        self._unverified = True
        syncing = _caller(_private.sync_parameters.name) if self.group.size > 1 else None
        if syncing is not None:
            wrapper = (_caller("__init__") or {}).get("self")
            if isinstance(wrapper, paddle.DataParallel) and syncing["comm_group"] is None:
                self._meet_data_parallel(wrapper.group, own)
                return destination
            self._meet_fleet(syncing["comm_group"], syncing["is_model_parallel"])
        destination.update(own())
        return destination

    def _meet_data_parallel(self, group: Any, own: Callable[[], dict[str, Any]]) -> None:
        """It would broadcast over the whole job, whatever its group."""
        places = _places(self.group, group)
        are_replicas = wrappers.are_replicas(places)
        if not are_replicas:
            wrappers.share_batch(self, "DataParallel", places)
        for parameter in self._expert_parameters().values():
            parameter.no_sync = not are_replicas
        tensors = own().values()  # a parallel layer in an expert now comes here, and sees the marks
        for tensor in tensors if are_replicas else self.router.parameters():
            if len(places) > 1 and not getattr(tensor, "no_sync", False):
                dist.broadcast(tensor.detach(), group.ranks[0], group)

    def _meet_fleet(self, group: Any, is_model_parallel: bool) -> None:
        """Fleet's optimizer sums norms over the mp group, and averages gradients over the rest."""
        places = _places(self.group, group)
        if is_model_parallel and not wrappers.are_one_group(places):
            problem = "under Fleet its group must be Fleet's get_model_parallel_group()"
            raise ValueError(self._message(problem))
        if not is_model_parallel:
            if not wrappers.are_replicas(places):
                problem = "Fleet would take its parts for copies: use get_model_parallel_group()"
                raise ValueError(self._message(problem))
            for parameter in self._expert_parameters().values():
                parameter.no_sync = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        mark(self)  # a copied parameter keeps only some of its attributes


def _caller(function: str) -> Mapping[str, Any] | None:
    """The variables of the innermost running function with this name."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame.f_locals if frame else None


@functools.lru_cache(64)  # ranks may hold different numbers of layers, within their experts
def _places(divider: uc.Group, group: Any) -> wrappers.Places:
    mine = wrappers.place(divider)
    if group is not None and len(group.ranks) == 1:
        return [mine]
    everyone: list[Any] = []
    dist.all_gather(everyone, paddle.to_tensor(mine), group=group)
    return [part.tolist() for part in everyone]
