from __future__ import annotations

import contextlib
import copy
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import paddle
import paddle.distributed as dist
from paddle.base import initializer
from paddle.base.framework import EagerParamBase
from paddle.nn.initializer.lazy_init import lazy_init_helper

from _unicomm_shared.layers.base import Layer
from _unicomm_shared.layers.toolkit import Array, Step, Toolkit
from _unicomm_shared.layers.wrappers import Wrapper
from unicomm.plugin import Tensor

from . import _backward, _parts, _private
from ._autograd import Function, last_derivative
from ._to_static import refuse_static_graph

_core = paddle.base.core
_OPTIMIZER_SETTINGS = ("optimize_attr", "regularizer", "need_clip")


class _WithBackward(Function):
    @staticmethod
    def forward(ctx: Any, forward: Step, backward: Step, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.step = backward
        # Returning an input, even detached, counts as changing it.
        return tuple(
            paddle.empty_like(t) if 0 in t.shape else t.view(t.shape) for t in forward(*inputs)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return last_derivative(lambda: ctx.step(*grads), *grads)


def _note_sync(wrapper: Any, inputs: Any) -> None:
    """The forward pass decides whether DataParallel reduces, wherever the backward pass runs."""
    if paddle.is_grad_enabled():
        wrapper._unicomm_armed = wrapper.grad_need_sync


def describe_data_parallel(wrapper: Any) -> Wrapper:
    reference = weakref.ref(wrapper)
    leaves = [p for p in wrapper.parameters() if not getattr(p, "no_sync", False)]
    reduced = {*map(id, leaves)}

    if "_unicomm_armed" not in vars(wrapper):
        wrapper._unicomm_armed = False
        wrapper.register_forward_pre_hook(_note_sync)

    def is_syncing() -> bool:
        live = reference()  # a program may call `forward` itself, past the hook
        return live is not None and (live._unicomm_armed or live.grad_need_sync)

    return Wrapper(
        "DataParallel", [wrapper.group], reduced, is_syncing, owner=wrapper, leaves=leaves
    )


class PaddleToolkit(Toolkit):
    namespace = paddle
    module_type = paddle.nn.Layer
    out_dim = 1

    def new_parameter(self, shape: Sequence[int], device: Any, dtype: Any) -> Tensor:
        return EagerParamBase.from_tensor(paddle.empty(shape, dtype, device=device))

    def copy_parameter(self, parameter: Tensor, index: tuple[slice, ...]) -> Tensor:
        settings = {name: copy.copy(getattr(parameter, name)) for name in _OPTIMIZER_SETTINGS}
        part = parameter.detach()[index].clone()
        return EagerParamBase.from_tensor(part, trainable=parameter.trainable, **settings)

    def fill_uniform(self, parameter: Tensor, bound: float) -> None:
        values = paddle.empty(parameter.shape, "float32", device=parameter.place)  # no 16-bit draws
        parameter.set_value(self.cast(values.uniform_(-bound, bound), parameter.dtype))

    def fill_normal(self, parameter: Tensor) -> None:
        values = paddle.empty(parameter.shape, "float32", device=parameter.place)
        parameter.set_value(self.cast(values.normal_(), parameter.dtype))

    def draw_as_configured(self, shape: Sequence[int], is_bias: bool) -> Array | None:
        get = (
            initializer._global_bias_initializer
            if is_bias
            else initializer._global_weight_initializer
        )
        if get() is None:
            return None
        with self.eagerly():
            return self.to_numpy(paddle.create_parameter([*shape], "float32", is_bias=is_bias))

    @contextlib.contextmanager
    def eagerly(self) -> Iterator[None]:
        lazy = lazy_init_helper()
        with contextlib.ExitStack() as restore:
            if lazy.state:
                lazy.disable()
                restore.callback(lazy.enable)
            yield

    def generators(self, like: Tensor) -> list[Any]:
        place, found = like.place, [_core.default_cpu_generator()]
        if place.is_gpu_place():
            found.append(_core.default_cuda_generator(place.gpu_device_id()))
        elif place.is_custom_place():
            custom = paddle.CustomPlace(place.custom_device_type(), place.custom_device_id())
            found.append(_core.default_custom_device_generator(custom))
        return found

    def bare_linear(self, weight: Tensor) -> Any:
        linear = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(), bias_attr=False)
        linear.weight = weight
        return linear

    def module_dict(self, modules: dict[str, Any]) -> Any:
        return paddle.nn.LayerDict(modules)

    def has_forward_hooks(self, module: Any) -> bool:
        return bool(module._forward_pre_hooks or module._forward_post_hooks)

    def announce(self, layer: Any) -> None:
        super().announce(layer)
        if lazy_init_helper().state:  # the program will call `initialize` on each parameter
            for parameter in layer.parameters():
                parameter.set_init_func(lambda parameter, block: None)

    def mark(self, layer: Layer) -> None:
        for name, cut in layer._cuts().items():
            if (parameter := layer._parameters.get(name)) is not None:
                parameter.split_axis = cut.axis
        for _, parameter, part in layer._parts():
            _parts.mark(parameter, part)

    def local(self, tensor: Tensor | None) -> Tensor:
        return tensor

    def is_own_part(self, parameter: Tensor) -> bool:
        return _parts.part_of(parameter) is not None

    def gradient(self, parameter: Tensor) -> Tensor | None:
        grad = getattr(parameter, "main_grad", None)  # where Fleet accumulates in float32
        return parameter.grad if grad is None else grad

    def new_gradient(self, parameter: Tensor) -> Tensor:
        return _backward.new_gradient(parameter)

    def after_gradient(self, parameter: Tensor, callback: Callable[[], None]) -> None:
        _backward.follow_passes()
        was_frozen, parameter.stop_gradient = parameter.stop_gradient, False
        _private.after_accumulation(parameter, callback)
        parameter.stop_gradient = was_frozen

    def after_backward(self, callback: Callable[[], None]) -> None:
        if not _backward.end_with(_backward.Ending(math.inf, callback)):
            _private.after_backward(callback)

    def wrappers(self, module: Any) -> Iterable[Wrapper]:
        if isinstance(module, paddle.DataParallel) and module.group is not None:
            yield describe_data_parallel(module)

    def gather(self, values: list[int], native: Any) -> list[list[int]]:
        if native.nranks == 1:
            return [values]
        everyone: list[Any] = []
        dist.all_gather(everyone, paddle.to_tensor(values), group=native)
        return [part.tolist() for part in everyone]

    def with_backward(self, forward: Step, backward: Step, *inputs: Tensor) -> Sequence[Tensor]:
        outputs = _WithBackward.apply(forward, backward, *inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tensor if tensor.dtype == dtype else tensor.astype(dtype)

    def autocast(self, *operands: Tensor | None) -> Sequence[Tensor | None]:
        if not paddle.is_autocast_enabled():
            return operands
        dtype = getattr(paddle, paddle.get_autocast_dtype())
        return [
            t if t is None or t.dtype == paddle.float64 else self.cast(t, dtype) for t in operands
        ]

    def call(self, function: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
        if 0 not in x.shape:
            return function(x, *args)
        # The backward pass of Paddle's matmul fails on an empty operand that needs no gradient.
        filler = paddle.zeros([1, x.shape[-1]], x.dtype, device=x.place)
        y = function(paddle.concat([x.flatten(0, -2), filler]), *args)
        return y.split([0, 1])[0].reshape([*x.shape[:-1], y.shape[-1]])

    def split(self, rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return rows.split(sizes)  # type: ignore[no-any-return]

    def is_free_to_read(self, tensor: Tensor) -> bool:
        return bool(tensor.place.is_cpu_place())

    def verify(self, layer: Layer) -> None:
        refuse_static_graph()
        if layer._unverified:
            with paddle.no_grad():
                layer._verify()

    def modules(self, module: Any) -> Iterable[Any]:
        return module.sublayers(include_self=True)  # type: ignore[no-any-return]

    def children(self, module: Any) -> dict[str, Any]:
        found = {name: child for name, child in module._sub_layers.items() if child is not None}
        is_wrapper = type(module).__module__.startswith("paddle.distributed.")
        return {
            "" if is_wrapper and name == "_layers" else f"{name}.": child
            for name, child in found.items()
        }

    def own_tensors(self, module: Any) -> dict[str, Tensor]:
        unstored = module._non_persistable_buffer_names_set
        found = {**module._parameters, **module._buffers}
        return {name: t for name, t in found.items() if t is not None and name not in unstored}

    def has_values(self, tensor: Tensor) -> bool:
        return bool(tensor._is_initialized() and not tensor.is_dist())

    def to_numpy(self, tensor: Tensor) -> Array:
        array: Array = tensor.numpy()
        return array.view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else array

    def from_numpy(self, array: Array, like: Tensor) -> Tensor:
        dtype = np.float32 if hasattr(ml_dtypes, array.dtype.name) else None
        return paddle.to_tensor(np.array(array, dtype, order="C"), place=like.place)

    def assign(self, tensor: Tensor, array: Array) -> None:
        tensor.set_value(self.cast(self.from_numpy(array, tensor), tensor.dtype))

    def gradient_to_clip(self, parameter: Tensor) -> Tensor | None:
        if not parameter.need_clip:
            return None
        grad = self.gradient(parameter)
        if grad is not None and grad.is_selected_rows():
            raise TypeError(f"clip_grad_norm_: {parameter.name} is sparse; use sparse=False")
        return grad

    def sum_of_squares(self, grads: Sequence[Tensor], dtype: Any) -> Tensor:
        return paddle.stack([self.cast(grad, dtype).square().sum() for grad in grads]).sum()

    def scale(self, grad: Tensor, factor: Tensor) -> None:
        paddle.assign(self.cast(self.cast(grad, factor.dtype) * factor, grad.dtype), grad)


KIT = PaddleToolkit()
