from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unicomm.plugin import GradientNode, Tensor

_Gradients = Callable[[], Sequence[Tensor | None]]


class Bridge(torch.autograd.Function):  # type: ignore[misc]
    """Records any unicomm op in torch's graph."""

    @staticmethod
    def forward(ctx: Any, node: GradientNode, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = node.forward(inputs)
        ctx.node, ctx.device_type = node, inputs[0].device.type
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*node.constants(outputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # may rerun a checkpointed forward, under its own autocast
        # Some derivatives, such as that of sgn, are zeros with no memory behind them.
        grads = tuple(None if grad is None or grad._is_zerotensor() else grad for grad in grads)
        step = functools.partial(ctx.node.backward, saved, grads, ctx.needs_input_grad[1:])
        with torch.autocast(ctx.device_type, enabled=False):
            return None, *last_derivative(step, *saved, *grads)


def last_derivative(compute: _Gradients, *sources: Tensor | None) -> Sequence[Tensor | None]:
    """`compute()`, which cannot be differentiated with respect to its `sources`.

    With torch's `once_differentiable`, `autograd.grad` takes such a derivative for zero.
    """
    return _Last.apply(compute, *sources) if torch.is_grad_enabled() else compute()


class _Last(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: _Gradients, *sources: Tensor | None) -> Sequence[Tensor | None]:
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("unicomm's ops and layers have no second derivatives")
