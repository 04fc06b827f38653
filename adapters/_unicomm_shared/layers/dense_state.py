"""The dense model's parameters as NumPy arrays, which load at any size and in either framework."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import unicomm as uc
from unicomm.plugin import Tensor

from .base import Layer, Sliced
from .moe import MoE, holder_of
from .shares import Cut
from .toolkit import Array, Toolkit

State = dict[str, Array]


class _Entry(NamedTuple):
    tensor: Tensor
    #: Whether the tensor is the transpose of torch's.
    is_transposed: bool
    #: In torch's layout.
    cut: Cut | None


def full_state_dict(kit: Toolkit, module: Any) -> State:
    if holder_of(kit, module):
        raise ValueError("full_state_dict: these are one rank's experts. Pass their layer")
    return _dense_state(kit, module, "")


def _dense_state(kit: Toolkit, module: Any, prefix: str) -> State:
    state = {}
    for name, (tensor, is_transposed, cut) in _entries(kit, module).items():
        array = kit.to_numpy(tensor)
        array = np.ascontiguousarray(array.T) if is_transposed else array
        if cut:
            parts = _gather(kit, module.group, {name: array}, tensor)
            array = np.concatenate([part[name] for part in parts], cut.axis)
        state[prefix + name] = array
    for name, child in kit.children(module).items():
        below = _dense_state(kit, child, prefix + name)
        if isinstance(module, MoE) and name == "experts.":
            for part in _gather(kit, module.group, below, module.router.weight):
                state |= part
        else:
            state |= below
    return state


def load_full_state_dict(kit: Toolkit, module: Any, state: Mapping[str, Array]) -> None:
    """Changes nothing unless all of this rank's part fits."""
    modules, state = [*_named_modules(kit, module)], dict(state)
    for prefix, each in modules:
        if isinstance(each, MoE):
            _leave_own_part(each, prefix, state)
    entries = {
        prefix + name: entry
        for prefix, each in modules
        for name, entry in _entries(kit, each).items()
    }
    for key in [key for key in state if key not in entries]:
        # A dense layer may call `gate` what its parallel copy calls `router`, or the reverse.
        for name, other in (("gate", "router"), ("router", "gate")):
            renamed = re.sub(rf"\b{name}(?=\.\w+$)", other, key)
            if renamed in entries and renamed not in state:
                state[renamed] = state.pop(key)
    for keys, problem in (
        ([key for key in entries if key not in state], "the state lacks"),
        ([key for key in state if key not in entries], "the module lacks"),
    ):
        if keys:
            raise ValueError(f"load_full_state_dict: {problem} {', '.join(keys)}")
    parts = [_own_part(key, np.asarray(state[key]), entry) for key, entry in entries.items()]
    for entry, part in zip(entries.values(), parts, strict=True):
        kit.assign(entry.tensor, part)
    for _, each in modules:
        if isinstance(each, Layer):
            each._vouch()


def _named_modules(kit: Toolkit, module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, module
    for name, child in kit.children(module).items():
        yield from _named_modules(kit, child, prefix + name)


def _entries(kit: Toolkit, module: Any) -> dict[str, _Entry]:
    tensors = kit.own_tensors(module)
    cuts = module._stored_cuts() if isinstance(module, Layer) else {}
    if isinstance(module, Sliced):
        module._require_stored(["weight"])  # also on one rank, for its layout
        cuts = cuts | {"weight": module._cut._replace(axis=module._torch_axis)}
        is_transposed = module._is_transposed
    else:
        is_transposed = bool(kit.out_dim) and isinstance(module, kit.namespace.nn.Linear)
    return {
        name: _Entry(tensor, is_transposed and name == "weight", cuts.get(name))
        for name, tensor in tensors.items()
    }


def _leave_own_part(layer: MoE, prefix: str, state: State) -> None:
    """Drops the other ranks' experts."""
    others = set(map(str, range(layer.num_experts))) - set(layer.experts.keys())
    for key in [key for key in state if key.startswith(prefix)]:
        name, *rest = key.removeprefix(prefix).split(".")
        if name == "experts" and rest and rest[0] in others:
            del state[key]


def _own_part(key: str, array: Array, entry: _Entry) -> Array:
    shape = tuple(entry.tensor.shape)[:: -1 if entry.is_transposed else 1]
    shape = entry.cut.whole_shape(shape) if entry.cut else shape
    if array.shape != shape:
        problem = f"{key} must be {list(shape)} in torch's layout, not {list(array.shape)}"
        raise ValueError(f"load_full_state_dict: {problem}")
    if array.dtype.type is np.void:
        problem = f"{key} has lost its dtype, as bfloat16 does in np.save. Save it as float32"
        raise TypeError(f"load_full_state_dict: {problem}")
    part = array[entry.cut.where] if entry.cut else array
    return part.T if entry.is_transposed else part


def _gather(kit: Toolkit, group: uc.Group, mine: State, like: Tensor) -> list[State]:
    """Every rank's arrays, whose names, shapes and dtypes may all differ."""
    header = json.dumps([(key, a.dtype.name, a.shape) for key, a in mine.items()]).encode()
    data = b"".join([header, *(array.tobytes() for array in mine.values())])

    def gather(array: Array, sizes: list[int] | None = None) -> Array:
        return kit.to_numpy(uc.all_gather(kit.from_numpy(array, like), sizes=sizes, group=group))

    lengths = gather(np.array([[len(header), len(data)]], np.int64))
    joined = gather(np.frombuffer(data, np.uint8), lengths[:, 1].tolist())
    messages = np.split(joined, np.cumsum(lengths[:-1, 1]))
    return [*map(_unpack, messages, lengths[:, 0])]


def _unpack(message: Array, start: int) -> State:
    state = {}
    for key, name, shape in json.loads(message[:start].tobytes()):
        array = state[key] = np.empty(shape, getattr(ml_dtypes, name, name))
        array.reshape(-1).view(np.uint8)[:] = message[start : start + array.nbytes]
        start += array.nbytes
    return state
