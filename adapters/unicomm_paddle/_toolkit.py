from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from _unicomm_layers.base import Step, Toolkit
from unicomm.plugin import Tensor

from ._autograd import Function, last_derivative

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


class PaddleToolkit(Toolkit):
    namespace = paddle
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

    def generators(self, like: Tensor) -> list[Any]:
        place, found = like.place, [_core.default_cpu_generator()]
        if place.is_gpu_place():
            found.append(_core.default_cuda_generator(place.gpu_device_id()))
        elif place.is_custom_place():
            custom = paddle.CustomPlace(place.custom_device_type(), place.custom_device_id())
            found.append(_core.default_custom_device_generator(custom))
        return found

    def bare_linear(self, weight: Tensor) -> Any:
        linear = paddle.nn.Linear(1, 1, bias_attr=False)
        linear.weight = weight
        return linear

    def module_dict(self, modules: dict[str, Any]) -> Any:
        return paddle.nn.LayerDict(modules)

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
