from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from _unicomm_shared.layers.base import Layer
from _unicomm_shared.layers.toolkit import Array, Step, Toolkit
from unicomm.plugin import Tensor

from ._checkpoints import follow_optimizers
from ._clipping import follow_clipping
from ._data_parallel import follow_wrappers

#: The name under which each of torch's wrappers holds its model.
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod")

_layers: weakref.WeakSet[Layer] = weakref.WeakSet()
follow_clipping(_layers)
follow_optimizers(_layers)
follow_wrappers(_layers)


def _verify(layer: Any) -> None:
    if layer._unverified:
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if not is_captured and torch._guards.active_fake_mode() is None:
            with _disable_current_modes(), torch.no_grad():
                layer._verify()


def _verify_as_traced(tracer: Any) -> None:
    """Dynamo runs this once. As a step of the graph, or a guard, it would cost on every call."""
    _verify(tracer.get_local("layer")._i_will_not_complain_if_bc_breaks_VariableTracker().value)


def _is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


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

    def fill_normal(self, parameter: Tensor) -> None:
        torch.nn.init.normal_(parameter)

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

    def announce(self, layer: Layer) -> None:
        _layers.add(layer)

    def with_backward(self, forward: Step, backward: Step, *inputs: Tensor) -> Sequence[Tensor]:
        return _WithBackward.apply(forward, backward, *inputs)  # type: ignore[no-any-return]

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tensor.to(dtype)

    def split(self, rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return [part.clone() for part in rows.split(sizes)]

    def pick(self, values: Tensor, index: Tensor) -> Tensor:
        return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)

    def is_free_to_read(self, tensor: Tensor) -> bool:
        return not torch.compiler.is_compiling() and tensor.is_cpu and self.has_values(tensor)

    def verify(self, layer: Layer) -> None:
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.comptime.comptime(_verify_as_traced)
        else:
            _verify(layer)

    def children(self, module: Any) -> dict[str, Any]:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return {"": module.module}
        found = {name: child for name, child in module._modules.items() if child is not None}
        return {"" if name in _WRAPPED else f"{name}.": child for name, child in found.items()}

    def own_tensors(self, module: Any) -> dict[str, Tensor]:
        if "_fsdp_wrapped_module" in module._modules:
            raise TypeError("FullyShardedDataParallel hides the parameters: use fully_shard")
        unstored = module._non_persistent_buffers_set
        found = {**module._parameters, **module._buffers}
        return {name: t for name, t in found.items() if t is not None and name not in unstored}

    def has_values(self, tensor: Tensor) -> bool:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            return False
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return False
        return bool(tensor.untyped_storage().nbytes())  # FSDP frees what it is not using

    def to_numpy(self, tensor: Tensor) -> Array:
        tensor = tensor.detach()
        tensor = tensor.full_tensor() if _is_distributed(tensor) else tensor
        tensor = tensor.to("cpu", copy=True)  # FSDP could not free memory that NumPy has seen
        name = str(tensor.dtype).removeprefix("torch.")
        if hasattr(np, name) or not hasattr(ml_dtypes, name):
            return np.asarray(tensor.numpy())
        return np.array(tensor.float().numpy(), getattr(ml_dtypes, name))

    def from_numpy(self, array: Array, like: Tensor) -> Tensor:
        dtype = np.float32 if hasattr(ml_dtypes, array.dtype.name) else None
        return torch.from_numpy(np.array(array, dtype, order="C")).to(like.device)

    def assign(self, tensor: Tensor, array: Array) -> None:
        if tensor.is_meta:
            raise ValueError("a parameter is on the meta device: call to_empty() first")
        values = self.from_numpy(array, tensor)
        if _is_distributed(tensor):
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = tensor.device_mesh, tensor.placements
            values = distribute_tensor(values, mesh, placements, src_data_rank=None)
        with torch.no_grad():
            tensor.copy_(values)

    def gradient_to_clip(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad

    def sum_of_squares(self, grads: Sequence[Tensor], dtype: Any) -> Tensor:
        norms: dict[Any, list[Tensor]] = {}
        for grad in grads:
            values = grad.coalesce().values() if grad.is_sparse else grad
            norm = torch.linalg.vector_norm(values, dtype=None if grad.is_complex() else dtype)
            layout = (norm.device_mesh, norm.placements) if _is_distributed(norm) else norm.device
            norms.setdefault(layout, []).append(norm)
        # One collective for each layout of DTensors, and not one for each gradient.
        totals = [torch.linalg.vector_norm(torch.stack(alike)) for alike in norms.values()]
        totals = [total.full_tensor() if _is_distributed(total) else total for total in totals]
        return torch.stack([total.to(totals[0].device, dtype) for total in totals]).square().sum()

    def scale(self, grad: Tensor, factor: Tensor) -> None:
        (grad.to_local() if _is_distributed(grad) else grad).mul_(factor.to(grad.device))
