"""Tensor- and expert-parallel layers for torch. See docs/layers.md."""

from typing import ClassVar

import torch

from _unicomm_layers import linear, moe
from _unicomm_layers.base import Toolkit

from ._toolkit import TorchToolkit

__all__ = ["ColumnParallelLinear", "ExpertParallelMoE", "RowParallelLinear"]


class _Module(torch.nn.Module):  # type: ignore[misc]
    _kit: ClassVar[Toolkit] = TorchToolkit()


class ColumnParallelLinear(linear.Column, _Module):
    """A Linear of which each rank computes `out_features / W` outputs."""


class RowParallelLinear(linear.Row, _Module):
    """A Linear of which each rank reads `in_features / W` inputs."""


class ExpertParallelMoE(moe.MoE, _Module):
    """A top-k mixture of experts of which each rank holds `num_experts / W`."""
