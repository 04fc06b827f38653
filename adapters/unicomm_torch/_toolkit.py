from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from _unicomm_layers.base import Step, Toolkit
from unicomm.plugin import Tensor


class _WithBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, forward: Step, backward: Step, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.steps = backward, forward
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # it is only under `create_graph`
            return None, None, *_WithBackward.apply(*ctx.steps, *grads)
        return None, None, *ctx.steps[0](*grads)


class TorchToolkit(Toolkit):
    namespace = torch
    out_dim = 0

    def new_parameter(self, shape: Sequence[int], device: Any, dtype: Any) -> Tensor:
        dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

    def copy_parameter(self, parameter: Tensor, index: tuple[slice, ...]) -> Tensor:
        part = parameter.detach()[index].clone(memory_format=torch.contiguous_format)
        return torch.nn.Parameter(part, parameter.requires_grad)

    def fill_uniform(self, parameter: Tensor, bound: float) -> None:
        torch.nn.init.uniform_(parameter, -bound, bound)

    def generators(self, like: Tensor) -> list[Any]:
        if like.device.type in ("cuda", "npu"):
            generators = getattr(torch, like.device.type).default_generators
            return [torch.default_generator, generators[like.device.index]]
        return [] if like.is_meta else [torch.default_generator]

    def bare_linear(self, weight: Tensor) -> Any:
        linear = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
        linear.weight = weight
        return linear

    def module_dict(self, modules: dict[str, Any]) -> Any:
        return torch.nn.ModuleDict(modules)

    def with_backward(self, forward: Step, backward: Step, *inputs: Tensor) -> Sequence[Tensor]:
        return _WithBackward.apply(forward, backward, *inputs)  # type: ignore[no-any-return]

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tensor.to(dtype)
