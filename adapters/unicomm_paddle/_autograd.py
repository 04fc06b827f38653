from __future__ import annotations

from typing import Any

import paddle

from unicomm.plugin import GradientNode, Tensor


class Bridge(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Records any unicomm op in Paddle's graph."""

    @staticmethod
    def forward(ctx: Any, node: GradientNode, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.node, ctx.needs = node, [not tensor.stop_gradient for tensor in inputs]
        outputs, saved = node.forward(inputs)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*node.constants(outputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensor() or ()
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            return tuple(ctx.node.backward(saved, grads, ctx.needs))
