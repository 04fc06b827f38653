"""Makes torch.distributed.checkpoint see the layers' slices, and an optimizer's state for them.

It takes plain tensors under one key for copies, and keeps one. A DTensor would tell it better, but
has the dense shape, and a `state_dict` has the slice's. So the slices are a subclass of Tensor.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from _unicomm_shared.layers.base import Layer
from _unicomm_shared.layers.shares import Cut, is_under_own_key
from unicomm.plugin import Tensor

#: Their result is still the slice.
_COPIES = frozenset(
    {"clone", "contiguous", "detach", "empty_like", "pin_memory", "zeros_like"}
    | {"bfloat16", "cpu", "cuda", "double", "float", "half", "to"}
)


class _Box(NamedTuple):
    """The shape of a stored tensor, and where this rank's part of it starts."""

    shape: tuple[int, ...]
    offsets: tuple[int, ...]


class _Place(NamedTuple):
    rank: int
    #: Under a key that only this rank has, and under one that all have.
    own: _Box
    shared: _Box | None
    #: The name of an expert's parameter, which makes a key this rank's own.
    expert: str | None

    def box(self, key: str) -> _Box:
        if is_under_own_key(key, self.rank) or (self.expert and self.expert in key):
            return self.own
        if self.shared is None:
            raise ValueError(
                f"{key} differs between the ranks of a unicomm layer, and a checkpoint would keep "
                "only one. Take an optimizer's state with get_optimizer_state_dict, and use "
                "unicomm_torch.parallel with FSDP, or save {f'shard{group.rank}': state}"
            )
        return self.shared


class _Slice(torch.Tensor):  # type: ignore[misc]
    """Computing with it gives plain tensors, and so does pickling it.

    torch has no protocol for most of what it must do, so it looks at who is calling.
    """

    _place: _Place
    #: What the load in progress reads, if not `_place.own`.
    _loading: _Box | None = None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        name, caller = getattr(func, "__name__", ""), sys._getframe(1).f_code.co_name
        if args and isinstance(args[0], _Slice):
            if caller == "_process_value_according_to_param_policy":  # an optimizer loads it
                return plain(result)
            if name in _COPIES or (name, caller) == ("new_empty", "_offload_tensor"):
                return _slice(result, args[0]._place)
        elif (name, caller) == ("copy_", "_iterate_state_dict") and type(result) is torch.Tensor:
            result.__class__, result._place = _Slice, args[1]._place  # async_save stages it
        return result

    def size(self, *dim: Any, **keywords: Any) -> Any:
        size, caller = plain(self).size(*dim, **keywords), sys._getframe(1)
        if caller.f_code.co_name != "create_default_local_load_plan":
            return size
        # The planner refuses a tensor that is not as large as the stored one.
        key, stored = caller.f_locals["fqn"], caller.f_locals["md"]
        self._loading = self._place.own if stored.size == size else self._place.box(key)
        return torch.Size(self._loading.shape)

    def __create_write_items__(self, key: str, value: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        box = self._place.box(key)
        properties = metadata.TensorProperties.create_from_tensor(plain(self))
        data = planner.TensorWriteData(self._chunk(box), properties, torch.Size(box.shape))
        index = metadata.MetadataIndex(key, box.offsets)
        return [planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)]

    def __create_chunk_list__(self) -> list[Any]:
        return [self._chunk(self._loading or self._place.shared or self._place.own)]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return plain(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _slice(copy.deepcopy(plain(self), memo), self._place)

    def __repr__(self) -> str:
        return repr(plain(self))

    def _chunk(self, box: _Box) -> Any:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return ChunkStorageMetadata(torch.Size(box.offsets), self.shape)


def plain(value: Any) -> Any:
    """A slice as a Tensor over the same memory. Anything else is returned as it is."""
    if not isinstance(value, _Slice):
        return value
    with torch._C.DisableTorchFunctionSubclass():
        return value.as_subclass(torch.Tensor)


def _slice(tensor: Tensor, place: _Place) -> Tensor:
    result = plain(tensor).as_subclass(_Slice)
    result._place = place
    return result


# async_save may hand the state to another process.
ForkingPickler.register(_Slice, lambda tensor: (_slice, (plain(tensor), tensor._place)))


def located(tensor: Tensor, rank: int, cut: Cut | None, expert: str | None = None) -> Tensor:
    """The tensor, over the same memory, as one that a checkpoint keeps apart from other ranks'."""
    shape = tuple(tensor.shape)
    if type(tensor) is torch.Tensor:
        shared = _Box(cut.whole_shape(shape), cut.offsets(len(shape))) if cut else None
        return _slice(tensor, _Place(rank, _Box(shape, (0,) * len(shape)), shared, expert))
    if hasattr(tensor, "_local_tensor"):  # FSDP has divided it again
        tensor, (chunk,) = tensor.detach(), tensor.__create_chunk_list__()
        place = _Place(rank, _Box(shape, tuple(chunk.offsets)), None, expert)
        tensor._local_tensor = _slice(tensor._local_tensor, place)
    return tensor


def follow_optimizers(layers: Iterable[Layer]) -> None:
    """From now on, each optimizer's `state_dict` locates what it holds for these layers.

    torch's hooks on `state_dict` belong to one optimizer, which a layer never meets.
    """
    state_dict: Callable[[Any], dict[str, Any]] = torch.optim.Optimizer.state_dict

    @functools.wraps(state_dict)
    def located_state_dict(optimizer: Any) -> dict[str, Any]:
        result = state_dict(optimizer)
        _locate_states(optimizer, result, layers)
        return result

    torch.optim.Optimizer.state_dict = located_state_dict


def _locate_states(optimizer: Any, packed: dict[str, Any], layers: Iterable[Layer]) -> None:
    places: dict[int, tuple[int, Cut | None, str | None]] = {}
    layers = [layer for layer in layers if layer.group.size > 1]
    for layer in layers:
        for name, parameter in layer._expert_parameters().items():
            places[id(parameter)] = layer.group.rank, None, name
    for layer in layers:
        rank, cuts = layer.group.rank, layer._cuts()
        places |= {id(getattr(layer, name)): (rank, cuts[name], None) for name in cuts}
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    for number, parameter in enumerate(parameters):
        if id(parameter) in places and number in packed.get("state", ()):
            rank, cut, expert = places[id(parameter)]
            packed["state"][number] = {
                name: located(value, rank, cut if value.shape == parameter.shape else None, expert)
                if torch.is_tensor(value) and value.ndim
                else value
                for name, value in packed["state"][number].items()
            }
