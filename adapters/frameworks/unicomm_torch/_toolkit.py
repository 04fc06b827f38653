from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist
from torch._C import DisableTorchFunctionSubclass as unguarded
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes

from _unicomm_shared.layers import parts
from _unicomm_shared.layers.base import Layer
from _unicomm_shared.layers.toolkit import Array, Step, Toolkit
from unicomm.plugin import Tensor

from . import _data_parallel, _rules  # noqa: F401
from ._divided import Divided, is_distributed, local, mark, part_of

#: The name under which each of torch's wrappers holds its model.
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod")


def _is_dry_run() -> bool:
    """Fake tensors have no values, and on a fake group every peer seems to be this rank."""
    has_fake_peers = dist.is_available() and dist.is_initialized() and dist.get_backend() == "fake"
    return has_fake_peers or torch._guards.active_fake_mode() is not None


def _verify(layer: Any) -> None:
    if layer._unverified:
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if not is_captured and not _is_dry_run():
            with _disable_current_modes(), torch.no_grad():
                layer._verify()


def _verify_as_traced(tracer: Any) -> None:
    """Dynamo runs this once. As a step of the graph, or a guard, it would cost on every call."""
    _verify(tracer.get_local("layer")._i_will_not_complain_if_bc_breaks_VariableTracker().value)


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
    module_type = torch.nn.Module
    out_dim = 0
    local = staticmethod(local)
    gather = staticmethod(_data_parallel.gather)
    wrappers = staticmethod(_data_parallel.wrappers_of)
    wrapped_around = staticmethod(_data_parallel.wrapped_around)
    #: The last pass that `after_backward` was asked about, and the callback.
    _queued: object = None

    def new_parameter(self, shape: Sequence[int], device: Any, dtype: Any) -> Tensor:
        dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

    def copy_parameter(self, parameter: Tensor, index: tuple[slice, ...]) -> Tensor:
        part = local(parameter).detach()[index].clone(memory_format=torch.contiguous_format)
        return torch.nn.Parameter(part, parameter.requires_grad)

    def fill_uniform(self, parameter: Tensor, bound: float) -> None:
        torch.nn.init.uniform_(local(parameter), -bound, bound)

    def fill_normal(self, parameter: Tensor) -> None:
        torch.nn.init.normal_(local(parameter))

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

    def has_forward_hooks(self, module: Any) -> bool:
        return bool(module._forward_hooks or module._forward_pre_hooks)

    def mark(self, layer: Any) -> None:
        for name, tensor, part in layer._parts():
            known = part_of(tensor)
            if known is None:
                # What FSDP gathers for one pass is its own affair, and so is `functional_call`'s.
                owner = layer.get_submodule(name.rpartition(".")[0])
                is_gathered = hasattr(owner, "_is_fsdp_managed_module") and not is_distributed(
                    tensor
                )
                if is_gathered or not isinstance(tensor, torch.nn.Parameter):
                    continue
            mark(tensor, part.added_to(known))

    def is_own_part(self, parameter: Tensor) -> bool:
        return isinstance(parameter, Divided) and not is_distributed(parameter)

    def gradient(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad

    def new_gradient(self, parameter: Tensor) -> Tensor:
        dtype = getattr(parameter, "grad_dtype", None)
        parameter.grad = torch.zeros_like(local(parameter), dtype=dtype)
        return parameter.grad

    def after_gradient(self, parameter: Tensor, callback: Callable[[], None]) -> None:
        if parameter.is_floating_point() or parameter.is_complex():
            was_trained = parameter.requires_grad
            parameter.requires_grad_().register_post_accumulate_grad_hook(lambda _: callback())
            parameter.requires_grad_(was_trained)

    def after_backward(self, callback: Callable[[], None]) -> None:
        if self._queued == (asked := (torch._C._current_graph_task_id(), callback)):
            return
        self._queued, queue = asked, torch.autograd.Variable._execution_engine.queue_callback
        # A reentrant checkpoint runs a pass of its own inside a node of the outer one.
        nodes = [each for each in parts.selves() if isinstance(each, BackwardCFunction)]
        if not nodes:
            queue(callback)
            return

        def after_node(*grads: Any) -> None:
            queue(callback)

        nodes[-1].register_hook(after_node)

    def call_expert(self, expert: Any, rows: Tensor) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            return super().call_expert(expert, rows)
        with unguarded():  # dynamo cannot trace `locally`
            return expert(rows)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, Divided):
            return torch.nn.functional.linear(x, weight, bias)
        with unguarded():  # `local` would add a node to the graph, and defeat autocast's cache
            return torch.nn.functional.linear(x, weight, bias)

    def embedding(self, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        if not isinstance(weight, Divided):
            return super().embedding(ids, weight, padding_idx)
        with unguarded():
            return super().embedding(ids, weight, padding_idx)

    def with_backward(self, forward: Step, backward: Step, *inputs: Tensor) -> Sequence[Tensor]:
        return _WithBackward.apply(forward, backward, *inputs)  # type: ignore[no-any-return]

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tensor.to(dtype)

    def split(self, rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return [part.clone() for part in rows.split(sizes)]

    def shape_result(self, y: Tensor, shape: Sequence[int]) -> Tensor:
        # Changing a view in place would drop the hook that FSDP has put on it.
        return torch.ops.aten._unsafe_view.default(y, shape)

    def is_free_to_read(self, tensor: Tensor) -> bool:
        return not torch.compiler.is_compiling() and tensor.is_cpu and self.has_values(tensor)

    def verify(self, layer: Layer) -> None:
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.comptime.comptime(_verify_as_traced)
        else:
            _verify(layer)

    def modules(self, module: Any) -> Iterable[Any]:
        return module.modules()  # type: ignore[no-any-return]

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
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) or self.is_own_part(tensor)
        if not is_plain or tensor.is_meta:
            return False
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return False
        return bool(tensor.untyped_storage().nbytes())  # FSDP frees what it is not using

    def to_numpy(self, tensor: Tensor) -> Array:
        tensor = local(tensor.detach())
        tensor = tensor.full_tensor() if is_distributed(tensor) else tensor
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
        if is_distributed(tensor):
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = tensor.device_mesh, tensor.placements
            values = distribute_tensor(values, mesh, placements, src_data_rank=None)
        with torch.no_grad():
            local(tensor).copy_(values)

    def sum_of_squares(self, grads: Sequence[Tensor], dtype: Any) -> Tensor:
        norms: dict[Any, list[Tensor]] = {}
        for grad in grads:
            values = grad.coalesce().values() if grad.is_sparse else grad
            norm = torch.linalg.vector_norm(values, dtype=None if grad.is_complex() else dtype)
            layout = (norm.device_mesh, norm.placements) if is_distributed(norm) else norm.device
            norms.setdefault(layout, []).append(norm)
        # One collective for each layout of DTensors, and not one for each gradient.
        totals = [torch.linalg.vector_norm(torch.stack(alike)) for alike in norms.values()]
        totals = [total.full_tensor() if is_distributed(total) else total for total in totals]
        return torch.stack([total.to(totals[0].device, dtype) for total in totals]).square().sum()

    def scale(self, grad: Tensor, factor: Tensor) -> None:
        (grad.to_local() if is_distributed(grad) else grad).mul_(factor.to(grad.device))
