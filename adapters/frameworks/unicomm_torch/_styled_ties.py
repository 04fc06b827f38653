"""Keeps a parameter that two modules share as one, where a style would give each a new one.

Programs often tie them again afterwards, so a lost tie shows only in a backward pass.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from unicomm.plugin import Tensor

from ._toolkit import TorchToolkit

_KIT = TorchToolkit()


class _Watch:
    """Raises if one backward pass reaches two of the parameters that stand for a shared one."""

    def __init__(self, name: str) -> None:
        self._name = name
        #: The backward pass and the id of the parameter that had the latest gradient.
        self.latest: tuple[int, int] | None = None

    def add(self, parameter: Tensor) -> None:
        if not parameter.is_inference():
            _KIT.after_gradient(parameter, functools.partial(self._on_gradient, id(parameter)))

    def _on_gradient(self, parameter: int) -> None:
        before, self.latest = self.latest, (torch._C._current_graph_task_id(), parameter)
        if before and before[0] == self.latest[0] and before[1] != parameter:
            raise RuntimeError(
                f"unicomm's styles: {self._name} was tied to another module's parameter, and the "
                "two would now train apart. Give both modules styles of unicomm that divide it "
                "alike, tie them again after parallelize_module, or give one a copy first"
            )


#: For each parameter that a style has replaced and that lives on: its watch, and its replacements
#: by their layouts.
_replaced = WeakIdKeyDictionary()


@contextlib.contextmanager
def keeping_ties(module: Any) -> Iterator[None]:
    """For the time in which a style replaces the module's parameters."""
    wholes = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    yield
    for name in [name for name in wholes if wholes[name] is not getattr(module, name)]:
        part, reference = getattr(module, name), weakref.ref(wholes[name])
        # Once training has begun, the earlier parts belong to another model.
        if wholes[name] not in _replaced or _replaced[wholes[name]][0].latest:
            _replaced[wholes[name]] = _Watch(f"a {type(module).__name__}'s {name}"), {}
        # With our own reference dropped, a parameter that nothing else holds is gone.
        watch, parts = _replaced[wholes.pop(name)]
        if (earlier := parts.setdefault((part.device_mesh, part.placements), part)) is not part:
            setattr(module, name, earlier)
        elif len(parts) > 1:
            watch.add(part)
        elif (held_elsewhere := reference()) is not None:
            watch.add(held_elsewhere)
            watch.add(part)
