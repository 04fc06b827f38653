"""Styles for torch's `parallelize_module` that use the fused matmuls. See docs/layers.md."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, parallel

import unicomm as uc
from _unicomm_shared.layers import replicas
from unicomm.plugin import Tensor

from ._toolkit import TorchToolkit

__all__ = ["ColwiseParallel", "RowwiseParallel"]

_KIT = TorchToolkit()


class ColwiseParallel(parallel.ColwiseParallel):  # type: ignore[misc]
    """torch's style. A Linear whose input is sharded by tokens runs `all_gather_matmul`."""

    def _apply(self, module: Any, device_mesh: Any) -> Any:
        if not _is_plain_linear(module):
            return super()._apply(module, device_mesh)
        style = copy.copy(self)
        style.desired_input_layouts = self.input_layouts  # so that torch's hook gathers nothing
        module.forward = functools.partial(_colwise, module, uc.adopt(device_mesh))
        return parallel.ColwiseParallel._apply(style, module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):  # type: ignore[misc]
    """torch's style. A Linear whose output is sharded by tokens runs `matmul_reduce_scatter`."""

    def _apply(self, module: Any, device_mesh: Any) -> Any:
        if _is_plain_linear(module):
            group, (layout,) = uc.adopt(device_mesh), self.output_layouts
            module.forward = functools.partial(_rowwise, module, group, layout)
        return super()._apply(module, device_mesh)


def _is_plain_linear(module: Any) -> bool:
    return getattr(module.forward, "__func__", None) is torch.nn.Linear.forward


def _colwise(linear: Any, group: uc.Group, input: Any) -> Tensor:
    mesh, dim = input.device_mesh, _token_dim(input, input.placements[0])
    if dim is None:
        whole = input.redistribute(placements=[Replicate()])
        return torch.nn.functional.linear(whole, linear.weight, linear.bias)
    bias = None if linear.bias is None else linear.bias.to_local()
    y = _fused(uc.all_gather_matmul, group, input, dim, linear.weight, bias)
    return _distributed(y, mesh, input.ndim - 1, (*input.shape[:-1], linear.weight.shape[0]))


def _rowwise(linear: Any, group: uc.Group, output_layout: Placement, input: Any) -> Tensor:
    mesh, dim = input.device_mesh, _token_dim(input, output_layout)
    if dim is None or not any(input.placements[0].is_shard(last) for last in (-1, input.ndim - 1)):
        return torch.nn.functional.linear(input, linear.weight, linear.bias)
    bias = None if linear.bias is None else linear.bias.to_local()
    if bias is not None and bias.requires_grad:  # each rank adds it to its own tokens
        bias = replicas.use_in_parts(_KIT, group, bias)
    y = _fused(uc.matmul_reduce_scatter, group, input, dim, linear.weight, bias)
    return _distributed(y, mesh, dim, (*input.shape[:-1], linear.weight.shape[0]))


def _token_dim(x: Any, placement: Placement) -> int | None:
    """The dim of tokens that the placement divides, if it divides one evenly."""
    if type(placement) is not Shard:
        return None
    dim: int = placement.dim % x.ndim
    return dim if dim < x.ndim - 1 and x.shape[dim] % x.device_mesh.size() == 0 else None


def _fused(
    op: Callable[..., Tensor], group: uc.Group, x: Any, dim: int, weight: Any, bias: Tensor
) -> Tensor:
    """The ops take the sequence first."""
    local = _arrived(x.to_local()).movedim(dim, 0)
    y = op(local, _local_weight(weight), bias=bias, trans_b=True, group=group)
    return y.movedim(0, dim).contiguous()


def _local_weight(weight: Any) -> Tensor:
    """`to_local`, but its gradient keeps the weight's layout.

    For uneven columns, that of torch 2.11 ends up replicated.
    """
    mesh, placements = weight.device_mesh, weight.placements
    layout = {"shape": weight.shape, "stride": weight.stride()}

    def backward(grad: Tensor) -> tuple[Tensor]:
        return (DTensor.from_local(grad.contiguous(), mesh, placements, run_check=False, **layout),)

    return _KIT.with_backward(lambda x: (x.to_local().detach(),), backward, weight)[0]


def _arrived(tensor: Tensor) -> Tensor:
    """The tensor once the collective that makes it, if torch has left one running, has ended."""
    if not isinstance(tensor, AsyncCollectiveTensor):
        return tensor
    return _KIT.with_backward(lambda x: (x.wait().detach(),), lambda grad: (grad,), tensor)[0]


def _distributed(local: Tensor, mesh: Any, dim: int, shape: tuple[int, ...]) -> Tensor:
    stride = tuple(math.prod(shape[later:]) for later in range(1, len(shape) + 1))
    return DTensor.from_local(
        local, mesh, [Shard(dim)], run_check=False, shape=torch.Size(shape), stride=stride
    )
