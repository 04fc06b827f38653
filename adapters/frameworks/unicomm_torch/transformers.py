"""Importing this registers `ep_implementation="unicomm"` with transformers. See docs/moe.md."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface

import unicomm as uc
from _unicomm_shared.layers import stacks
from unicomm.plugin import Tensor

from ._experts import ByMoeMlp, ByOwnForward, Mix, on_shared_batch
from ._toolkit import TorchToolkit

__all__: list[str] = []

_KIT = TorchToolkit()


class _Unicomm(EPImplementation):  # type: ignore[misc]
    """transformers divides the weights, makes them plain for a call, and scales their gradients."""

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._experts, self._group = experts, uc.adopt(ep_mesh)
        self._sharers = uc.adopt(tp_mesh) if tp_mesh.size() > 1 else None

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        mix = self._mix
        if self._sharers is None:
            return mix(x, ids, weights)
        if self.shares_batch and isinstance(mix, ByMoeMlp) and not torch.is_grad_enabled():
            # On CPU a dispatch takes as long as one token's GEMMs.
            if _KIT.is_free_to_read(x) and len(x) == 1 and not torch.is_autocast_enabled("cpu"):
                return mix.on_one_token(x[0], ids[0].tolist(), weights)
            # All ranks know the count, so no host need wait for its device, and a graph can decode.
            mix = dataclasses.replace(mix, max_tokens=len(x) // self._group.size + 1)
        return on_shared_batch(mix, self._sharers, x, ids, weights)

    @functools.cached_property
    def _mix(self) -> Mix:
        """Chosen at the first call, as loading may yet quantise the weights."""
        experts, group = self._experts, self._group
        if stacks.is_declared(experts) and (found := stacks.try_to_recognise(_KIT, experts)):
            return ByMoeMlp(found, functools.partial(getattr, experts), group)
        return ByOwnForward(self.experts_forward, self.num_local_experts * group.size, group)


EPImplementationInterface.register("unicomm", _Unicomm)
