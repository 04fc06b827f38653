"""Styles for torch's `parallelize_module` on the fused ops. See docs/reference/layers.md."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import (
    DTensor,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
    parallel,
)

import unicomm as uc
from unicomm.plugin import Tensor

from ._fused_linear import gather_linear, linear_scatter
from ._styled_experts import ExpertParallelForward
from ._styled_ties import keeping_ties
from ._toolkit import TorchToolkit

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel"]

_KIT = TorchToolkit()


class ColwiseParallel(parallel.ColwiseParallel):  # type: ignore[misc]
    """torch's style. A Linear whose input is sharded by tokens runs `all_gather_matmul`.

    Linears that are called one after another on the same tensor share one gather. Each gathers for
    itself under `torch.compile` and `inference_mode`, and if it alone is wrapped in `fully_shard`
    or a checkpoint. There, gather once with torch's `PrepareModuleInput`.
    """

    def _apply(self, module: Any, device_mesh: Any) -> Any:
        style = copy.copy(self)
        if _is_plain_linear(module):
            style._prepare_input_fn = _as_distributed  # torch's hook would gather
            gathers = self.input_layouts != self.desired_input_layouts
            module.forward = functools.partial(_colwise, module, uc.adopt(device_mesh), gathers)
        with keeping_ties(module):
            return parallel.ColwiseParallel._apply(style, module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):  # type: ignore[misc]
    """torch's style. A Linear whose output is sharded by tokens runs `matmul_reduce_scatter`."""

    def _apply(self, module: Any, device_mesh: Any) -> Any:
        if _is_plain_linear(module):
            group, (layout,) = uc.adopt(device_mesh), self.output_layouts
            module.forward = functools.partial(_rowwise, module, group, layout)
        with keeping_ties(module):
            return super()._apply(module, device_mesh)


class ExpertParallel(parallel.ParallelStyle):  # type: ignore[misc]
    """Divides a module of stacked experts, which is called with `(x, topk_ids, topk_weights)`.

    Each of its parameters and buffers must have an entry for each expert along dim 0, and becomes a
    DTensor that is sharded there. It runs `moe_mlp` if `GatedExperts.from_dense` would take it; on
    the meta device, only transformers' own modules do. Any other runs its own `forward` on the rows
    that arrive, with one slot each, and sees only this rank's experts, also in `num_experts`. The
    first call raises if a token's result is not the sum of its slots'.

    Args:
        sequence_parallel: Each rank has tokens of its own. Pass False if all hold the same, as
            under tensor parallelism.
        mean: Whether the model's loss is the mean of the ranks' losses, or their sum. By default it
            is the mean if FSDP2 or DDP spans the mesh. `set_gradient_divide_factor` on the experts
            overrides it.
        spare_experts: As in `moe_mlp`.
        max_tokens: As in `moe_mlp`. `torch.compile` needs it.
    """

    def __init__(
        self,
        *,
        sequence_parallel: bool = True,
        mean: bool | None = None,
        spare_experts: int = 0,
        max_tokens: int | None = None,
    ) -> None:
        super().__init__()
        self.sequence_parallel, self.mean = sequence_parallel, mean
        self.spare_experts, self.max_tokens = spare_experts, max_tokens

    def _apply(self, module: Any, device_mesh: Any) -> Any:
        options = {"spare_experts": self.spare_experts, "max_tokens": self.max_tokens}
        group = uc.adopt(device_mesh)
        forward = ExpertParallelForward(module, group, self.sequence_parallel, self.mean, **options)
        with keeping_ties(module):
            self._divide(module, device_mesh)
        module.forward, module.named_modules = forward.__call__, forward.named_modules
        return module

    def _divide(self, module: Any, device_mesh: Any) -> None:
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            part = distribute_tensor(
                tensor, device_mesh, [Shard(0)], src_data_rank=self.src_data_rank
            )
            if isinstance(tensor, torch.nn.Parameter):
                part = torch.nn.Parameter(part, tensor.requires_grad)
            setattr(module, name, part)


def _is_plain_linear(module: Any) -> bool:
    return getattr(module.forward, "__func__", None) is torch.nn.Linear.forward


def _as_distributed(layouts: Any, desired: Any, module: Any, inputs: Any, mesh: Any) -> Any:
    if isinstance(given := inputs[0], DTensor):
        return given
    x = DTensor.from_local(given, mesh, layouts, run_check=False)
    if not torch.compiler.is_compiling() and not x.is_inference():
        x._made_from = given, x._version  # each Linear that shares `given` gets another `x`
    return x


def _source(x: Any) -> Tensor:
    """The tensor that the model passed, unless a later hook has changed it."""
    if torch.compiler.is_compiling() or not hasattr(x, "_made_from"):
        return x
    given, version = x._made_from
    return given if version == x._version else x


def _colwise(linear: Any, group: uc.Group, gathers: bool, input: Any, **kwargs: Any) -> Tensor:
    mesh, dim = input.device_mesh, _token_dim(input, input.placements[0])
    if dim is None or not (own := _parameters(linear, mesh, Shard(0), Shard(0))):
        # Even from Replicate, redistributing would all-reduce each Linear's gradient.
        if gathers:
            input = input.redistribute(placements=[Replicate()], async_op=True)
        return type(linear).forward(linear, input, **kwargs)
    weight, bias = own
    x = _sequence_first(input, dim)
    y = gather_linear(group, linear, _source(input), dim, x, *_local(weight, bias), **kwargs)
    return _distributed(y, dim, mesh, input.ndim - 1, (*input.shape[:-1], weight.shape[0]))


def _rowwise(linear: Any, group: uc.Group, layout: Placement, input: Any, **kwargs: Any) -> Tensor:
    mesh, dim = input.device_mesh, _token_dim(input, layout)
    by_features = input.placements in ((Shard(-1),), (Shard(input.ndim - 1),))
    if dim is None or not (
        by_features and (own := _parameters(linear, mesh, Shard(1), Replicate()))
    ):
        return type(linear).forward(linear, input, **kwargs)
    weight, bias = own
    y = linear_scatter(group, _sequence_first(input, dim), *_local(weight, bias), **kwargs)
    return _distributed(y, dim, mesh, dim, (*input.shape[:-1], weight.shape[0]))


def _parameters(linear: Any, mesh: Any, *placements: Placement) -> tuple[Any, Any] | None:
    """The weight and bias, unless a new class or a tie has undone what the style set up."""
    if type(linear).forward is not torch.nn.Linear.forward:
        return None
    own = linear.weight, linear.bias
    for tensor, placement in zip(own, placements, strict=True):
        if tensor is not None and not (
            isinstance(tensor, DTensor)
            and tensor.placements == (placement,)
            and tensor.device_mesh == mesh
        ):
            return None
    return own


def _token_dim(x: Any, placement: Placement) -> int | None:
    """The dim of tokens that the placement divides, if it divides one evenly."""
    if type(placement) is not Shard:
        return None
    dim: int = placement.dim % x.ndim
    return dim if dim < x.ndim - 1 and x.shape[dim] % x.device_mesh.size() == 0 else None


def _sequence_first(x: Any, dim: int) -> Tensor:
    return _arrived(x.to_local()).movedim(dim, 0)


def _local(weight: Any, bias: Any) -> tuple[Tensor, Tensor | None]:
    return _local_weight(weight), None if bias is None else bias.to_local()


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


def _distributed(y: Tensor, token_dim: int, mesh: Any, dim: int, shape: tuple[int, ...]) -> Tensor:
    local = y.movedim(0, token_dim).contiguous()
    stride = tuple(math.prod(shape[later:]) for later in range(1, len(shape) + 1))
    return DTensor.from_local(
        local, mesh, [Shard(dim)], run_check=False, shape=torch.Size(shape), stride=stride
    )
