"""Tensor- and expert-parallel layers for torch. See docs/layers.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from _unicomm_shared.layers import clipping, dense_state, gated, linear, moe, vocabulary
from _unicomm_shared.layers.parts import locally
from _unicomm_shared.layers.toolkit import Array
from unicomm.plugin import Tensor

from . import _private
from ._divided import local
from ._module import KIT as _KIT
from ._module import Module as _Module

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

_private.require_watched()


class ColumnParallelLinear(linear.Column, _Module):
    """A Linear of which each rank computes `out_features / W` outputs."""


class RowParallelLinear(linear.Row, _Module):
    """A Linear of which each rank reads `in_features / W` inputs."""


class VocabParallelEmbedding(vocabulary.Embedding, _Module):
    """An Embedding of which each rank holds `num_embeddings / W` rows."""


class GatedExperts(gated.Experts, _Module):
    """Gated experts in two stacks, of which each rank holds `num_experts / W`. It has no router."""


class ExpertParallelMoE(moe.MoE, _Module):
    """A top-k mixture of experts of which each rank holds `num_experts / W`."""

    def reset_parameters(self) -> None:
        """Collective. Draws the router, and resets each expert's modules under its own seed."""

        def reset(module: Any) -> None:
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
            elif [*module.parameters(recurse=False)]:
                problem = f"an expert's {type(module).__name__} has no reset_parameters()"
                raise TypeError(self._message(problem))

        seed = self._agree_on_seed(self.router.weight)
        self._draw_router(seed)
        for number, expert in self.experts.items():
            with self._expert_seed(seed, int(number)):
                expert.apply(reset)
        self._vouch()


def vocab_parallel_cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, group: Any = None
) -> Tensor:
    """Each token's loss, the same on every rank, from `[..., V/W]` logits and `[...]` ids.

    It is computed in float32 or wider, and is 0 where the target is `ignore_index`. An id outside
    the vocabulary is an error. It keeps no copy of the logits, so do not change them in place.
    """
    return vocabulary.cross_entropy(_KIT, logits, target, ignore_index, group)


def clip_grad_norm_(module: Any, max_norm: float) -> Tensor:
    """Collective. Clips by the 2-norm of the dense model's gradient, and returns that norm.

    It covers one pipeline stage. After an overflow on one rank, all ranks' gradients are NaN.
    """
    return clipping.clip_grad_norm(_KIT, module, max_norm)


def full_state_dict(module: Any) -> dict[str, Array]:
    """Collective. The dense model's parameters and buffers, as NumPy arrays on every rank.

    Each Linear's weight is `[out, in]`. `np.save` loses bfloat16, so store such arrays as float32.
    """
    return dense_state.full_state_dict(_KIT, module)


def load_full_state_dict(module: Any, state: Mapping[str, Array]) -> None:
    """Collective. Loads this rank's part of a `full_state_dict` of any size and framework."""
    dense_state.load_full_state_dict(_KIT, module, state)
