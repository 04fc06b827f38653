"""The base of the layers in torch, which keeps the marks on their parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch

from _unicomm_shared.layers import base, parts
from _unicomm_shared.layers.toolkit import Toolkit

from ._checkpoints import refuse_full_state
from ._data_parallel import follow_ddp
from ._divided import Divided, mark, part_of, unmarked
from ._toolkit import TorchToolkit

KIT = TorchToolkit()
follow_ddp(KIT)


class Module(base.Layer, torch.nn.Module):  # type: ignore[misc]
    _kit: ClassVar[Toolkit] = KIT

    # A tool that looks for a model's parameters walks through one of these two.

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._mark()
        return super().named_modules(*args, **kwargs)

    def named_children(self) -> Any:
        if not torch.compiler.is_compiling():
            self._mark()
            if any(parts.is_in(frame, "torch.distributed.fsdp") for frame in parts.frames()):
                self._must_look = self._unverified = True
        return super().named_children()

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._mark()
        if not parts.is_local():
            for _, _, part in self._parts():
                refuse_full_state(part)
                break
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        # With assign=True the tensors become the parameters, and would bring another model's marks.
        state.update({key: unmarked(state[key]) for key in state if key.startswith(prefix)})
        super()._load_from_state_dict(state, prefix, *args, **kwargs)
        self._mark()
        self._unverified = True

    def _replicate_for_data_parallel(self) -> NoReturn:
        problem = "DataParallel's threads cannot share a rank: use DistributedDataParallel"
        raise RuntimeError(self._message(problem))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._must_look = self._unverified = True
        self._kit.announce(self)


def _mark_states(state_dict: Callable[[Any], dict[str, Any]]) -> Callable[[Any], dict[str, Any]]:
    """State that came from a file has no mark until the next step, and may be saved before it."""

    @functools.wraps(state_dict)
    def marked_state_dict(optimizer: Any) -> dict[str, Any]:
        marked = [p for p in optimizer.state if isinstance(p, Divided)]
        if marked and not parts.is_local():
            refuse_full_state(marked[0]._unicomm_part)
        for parameter in marked:
            part, state = parameter._unicomm_part, optimizer.state[parameter]
            for value in state.values() if isinstance(state, dict) else ():
                if torch.is_tensor(value) and part_of(value) is None and value.ndim:
                    mark(value, part._replace(is_reshaped=value.shape != parameter.shape))
        return state_dict(optimizer)

    return marked_state_dict


# torch's own hooks on `state_dict` belong to one optimizer, which a layer never meets.
torch.optim.Optimizer.state_dict = _mark_states(torch.optim.Optimizer.state_dict)
