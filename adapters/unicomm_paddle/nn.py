"""Tensor- and expert-parallel layers for Paddle. See docs/layers.md."""

from typing import ClassVar

import paddle

from _unicomm_layers import linear, moe
from _unicomm_layers.base import Toolkit

from ._toolkit import PaddleToolkit

__all__ = ["ColumnParallelLinear", "ExpertParallelMoE", "RowParallelLinear"]


class _Layer(paddle.nn.Layer):  # type: ignore[misc]
    _kit: ClassVar[Toolkit] = PaddleToolkit()


class ColumnParallelLinear(linear.Column, _Layer):
    """A Linear of which each rank computes `out_features / W` outputs."""


class RowParallelLinear(linear.Row, _Layer):
    """A Linear of which each rank reads `in_features / W` inputs."""


class ExpertParallelMoE(moe.MoE, _Layer):
    """A top-k mixture of experts of which each rank holds `num_experts / W`."""
