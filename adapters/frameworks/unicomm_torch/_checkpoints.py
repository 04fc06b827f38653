"""Tells torch.distributed.checkpoint where a marked tensor lies in the dense model's.

It takes plain tensors under one key for copies, and keeps one. A DTensor would tell it better, but
has the dense shape, and a `state_dict` has the slice's.
"""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._C import DisableTorchFunctionSubclass as unguarded

from _unicomm_shared.layers import parts
from _unicomm_shared.layers.parts import Part
from _unicomm_shared.layers.shares import is_under_own_key
from unicomm.plugin import Tensor


class _Box(NamedTuple):
    """The shape of a stored tensor, and where this rank's part of it starts."""

    shape: tuple[int, ...]
    offsets: tuple[int, ...]


def _own_box(shape: tuple[int, ...]) -> _Box:
    return _Box(shape, (0,) * len(shape))


def _box(part: Part, shape: tuple[int, ...], key: str) -> _Box:
    if is_under_own_key(key, part.rank):
        return _own_box(shape)
    # An expert's number makes a key its own.
    is_named = part.expert is None or ".".join(part.expert.split(".")[:2]) + "." in key
    if not is_named or (part.cut and part.is_reshaped):
        raise ValueError(
            f"{key} differs between the ranks of a unicomm layer, and a checkpoint would keep only "
            "one. Take an optimizer's state with get_optimizer_state_dict, or save "
            "{f'shard{group.rank}': state}"
        )
    if part.cut is None:
        return _own_box(shape)
    return _Box(part.cut.whole_shape(shape), part.cut.offsets(len(shape)))


class Checkpointable:
    """torch's protocol for a tensor of which each rank has a piece."""

    _unicomm_part: Part
    shape: Any
    #: What the load in progress reads.
    _loading: _Box | None = None

    def __create_write_items__(self, key: str, value: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        box = _box(self._unicomm_part, tuple(self.shape), key)
        properties = metadata.TensorProperties.create_from_tensor(self.__get_tensor_shard__(None))
        data = planner.TensorWriteData(chunk := self._chunk(box), properties, torch.Size(box.shape))
        index = metadata.MetadataIndex(key, chunk.offsets)
        return [planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)]

    def __create_chunk_list__(self) -> list[Any]:
        if self._loading is None and self._unicomm_part.cut:
            problem = "this planner does not say which tensor it loads"
            raise self._unicomm_part.refusal(problem, "Load with torch's DefaultLoadPlanner")
        return [self._chunk(self._loading or _own_box(tuple(self.shape)))]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        with unguarded():
            return getattr(self, "_local_tensor", self).detach()  # type: ignore[union-attr]

    def _chunk(self, box: _Box) -> Any:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        if not hasattr(self, "_local_tensor"):
            return ChunkStorageMetadata(torch.Size(box.offsets), self.shape)
        (shard,) = super().__create_chunk_list__()  # type: ignore[misc]
        offsets = map(sum, zip(box.offsets, shard.offsets, strict=True))
        return ChunkStorageMetadata(torch.Size(offsets), shard.sizes)


def size_for(caller: FrameType, tensor: Checkpointable) -> Any:
    """The stored size, if the loader's planner asks: it refuses a tensor that is smaller."""
    if caller.f_code.co_name != "create_default_local_load_plan":
        return None
    key, stored, shape = caller.f_locals["fqn"], caller.f_locals["md"], tuple(tensor.shape)
    tensor._loading = (
        _own_box(shape) if stored.size == shape else _box(tensor._unicomm_part, shape, key)
    )
    return torch.Size(tensor._loading.shape)


def refuse_full_state(part: Part) -> None:
    """torch's `full_state_dict=True` gathers DTensors, and takes all else to be whole."""
    for frame in parts.frames():
        if parts.is_in(frame, "torch.distributed.checkpoint.state_dict"):
            is_getter = frame.f_code.co_name.startswith("get_")
            if is_getter and getattr(frame.f_locals.get("options"), "full_state_dict", False):
                problem = "torch's full_state_dict=True gathers only DTensors"
                raise part.refusal(problem, parts.EXPORTING)
