"""Tensor- and expert-parallel layers for Paddle. See docs/layers.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from _unicomm_shared.layers import clipping, dense_state, gated, linear, moe, vocabulary
from _unicomm_shared.layers.parts import locally
from _unicomm_shared.layers.toolkit import Array
from unicomm.plugin import Tensor

from ._fleet_layers import FleetLayer as _Layer
from ._parts import local
from ._toolkit import KIT as _KIT

__all__ = [
    "ColumnParallelLinear",
    "ExpertParallelMoE",
    "GatedExperts",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "clip_grad_norm_",
    "full_state_dict",
    "load_full_state_dict",
    "local",
    "locally",
    "vocab_parallel_cross_entropy",
]
local.__module__ = locally.__module__ = __name__  # what pickles name


class _SharesWeight(_Layer):
    """An embedding's weight is the transpose of a Linear's, so a shared one brings its layout."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and hasattr(value, "split_axis"):
            self._cut: Any = self._cut._replace(axis=value.split_axis)


class ColumnParallelLinear(linear.Column, _SharesWeight):
    """A Linear of which each rank computes `out_features / W` outputs."""


class RowParallelLinear(linear.Row, _Layer):
    """A Linear of which each rank reads `in_features / W` inputs."""


class VocabParallelEmbedding(vocabulary.Embedding, _SharesWeight):
    """An Embedding of which each rank holds `num_embeddings / W` rows."""


class GatedExperts(gated.Experts, _Layer):
    """Gated experts in two stacks, of which each rank holds `num_experts / W`. It has no router."""


class ExpertParallelMoE(moe.MoE, _Layer):
    """A top-k mixture of experts of which each rank holds `num_experts / W`."""


def vocab_parallel_cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, group: Any = None
) -> Tensor:
    """Each token's loss, the same on every rank. See `unicomm_torch.nn` for these functions."""
    return vocabulary.cross_entropy(_KIT, logits, target, ignore_index, group)


def clip_grad_norm_(module: Any, max_norm: float) -> Tensor:
    """Collective. Clips by the dense model's norm, less the parameters without `need_clip`."""
    return clipping.clip_grad_norm(_KIT, module, max_norm)


def full_state_dict(module: Any) -> dict[str, Array]:
    """Collective. The dense model as NumPy arrays. Each Linear's weight is `[out, in]`."""
    return dense_state.full_state_dict(_KIT, module)


def load_full_state_dict(module: Any, state: Mapping[str, Array]) -> None:
    """Collective. Loads this rank's part of a `full_state_dict` of any size and framework."""
    dense_state.load_full_state_dict(_KIT, module, state)
