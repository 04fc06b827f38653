from __future__ import annotations

from typing import Any

import torch

from unicomm.plugin import GradientNode, Tensor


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
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # may rerun a checkpointed forward, under its own autocast
        # Some derivatives, such as that of sgn, are zeros with no memory behind them.
        grads = tuple(None if grad is None or grad._is_zerotensor() else grad for grad in grads)
        with torch.autocast(ctx.device_type, enabled=False):
            return None, *ctx.node.backward(saved, grads, ctx.needs_input_grad[1:])
