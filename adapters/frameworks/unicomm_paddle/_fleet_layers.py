"""The base of the layers in Paddle, which meets its wrappers and its checkpoints."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import paddle
import paddle.distributed as dist

from _unicomm_shared.layers import base, parts, wrappers
from _unicomm_shared.layers.routed import Routed
from _unicomm_shared.layers.toolkit import Toolkit
from _unicomm_shared.layers.wrappers import Wrapper

from . import _optimizers, _private, _sharding  # noqa: F401
from ._toolkit import KIT, describe_data_parallel


class FleetLayer(base.Layer, paddle.nn.Layer):  # type: ignore[misc]
    _kit: ClassVar[Toolkit] = KIT

    def named_sublayers(self, *args: Any, **kwargs: Any) -> Any:
        """A tool that looks for a model's parameters walks through it."""
        self._mark()
        return super().named_sublayers(*args, **kwargs)

    def _verify(self) -> None:
        if self.group.size > 1 and not parts.is_local():
            for name, cut in self._cuts().items():
                if name not in self._parameters and getattr(self, name) is not None:
                    part = parts.Part(type(self).__name__, self.group.rank, (self.group,), cut)
                    raise part.refusal(f"a hook computes its {name}", "Remove that hook")
        super()._verify()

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
        self._mark()
        place = destination, include_sublayers, structured_name_prefix
        return super()._state_dict_impl(*place, include_non_persistable_buffer, use_hook, keep_vars)

    def _obtain_parameters_buffers(self, destination: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Every wrapper asks so for what it will broadcast. Only its frame shows the group."""
        destination = OrderedDict() if destination is None else destination
        own = functools.partial(super()._obtain_parameters_buffers, None, *args, **kwargs)
        self._mark()
        syncing = _caller(_private.sync_parameters.name) if self.group.size > 1 else None
        if syncing is not None:
            wrapper = (_caller("__init__") or {}).get("self")
            if isinstance(wrapper, paddle.DataParallel) and syncing["comm_group"] is None:
                self._meet_data_parallel(wrapper, own)
                return destination
            self._meet_fleet(
                syncing["comm_group"] or dist.get_group(0), syncing["is_model_parallel"]
            )
        destination.update(own())
        return destination

    def _meet(self, wrapper: Wrapper) -> None:
        """Keeps divided parameters from a wrapper whose ranks hold different ones, or raises."""
        is_spanned = isinstance(self, Routed) and self._spans(wrapper)
        if not is_spanned and wrappers.count_parts(KIT.gather, self.group, wrapper.groups) != 1:
            raise wrappers.refusal(type(self).__name__, wrapper.name)
        if isinstance(self, Routed):
            for parameter in self._divided_parameters():
                parameter.no_sync = is_spanned
            if is_spanned:
                self._share_batch(wrapper, self._divided_parameters())

    def _meet_data_parallel(self, wrapper: Any, own: Callable[[], dict[str, Any]]) -> None:
        """It would broadcast over the whole job, whatever its group."""
        self._meet(describe_data_parallel(wrapper))
        tensors = own().values()  # a parallel layer in an expert now comes here, and sees the marks
        group, is_spanned = wrapper.group, any(map(_is_left_out, self._divided_parameters()))
        tensors = self.parameters() if is_spanned else tensors  # an expert's buffers are its own
        for tensor in tensors if group.nranks > 1 else ():
            if not _is_left_out(tensor):
                dist.broadcast(tensor.detach(), group.ranks[0], group)

    def _meet_fleet(self, group: Any, is_model_parallel: bool) -> None:
        """Its optimizer sums norms over the mp and sharding groups, so only those may divide."""
        count = wrappers.count_parts(KIT.gather, self.group, [group])
        if is_model_parallel:
            is_served = count == self.group.size == group.nranks
        else:
            topology = dist.fleet.get_hybrid_communicate_group() if count != 1 else None
            is_served = topology is None or group is topology.get_sharding_parallel_group()
        if not is_served:
            raise ValueError(self._message(_sharding.NOT_SERVED))
        if not is_model_parallel:
            self._meet(_sharding.sharding(group))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._must_look = self._unverified = True
        KIT.announce(self)  # a copied parameter keeps only some of its attributes


def _is_left_out(tensor: Any) -> bool:
    return getattr(tensor, "no_sync", False)


def _caller(function: str) -> Mapping[str, Any] | None:
    """The variables of the innermost running function with this name."""
    return next((f.f_locals for f in parts.frames() if f.f_code.co_name == function), None)
