"""All-reduce fused with the residual add and RMSNorm that follow it in a transformer."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

from .._contracts.backend import Call, Runner
from .._contracts.op import Checked, Gradients, Op, Site, Tensors
from .._contracts.params import Param
from .._contracts.spec import Spec, Tensor, widened
from .._engine.checks import require_dtype, require_shape
from .._engine.node import Node
from .._engine.run import run
from .._registry.steps import portable
from .collectives import all_reduce


def all_reduce_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-6, group: Any = None
) -> tuple[Any, Any]:
    """`(h / sqrt(mean(h**2, -1) + eps) * weight, h)` in x's dtype.

    `h = all_reduce(x) + residual` is computed in float32 and rounded once.
    """
    result: tuple[Any, Any] = run(_RMSNORM, group, (x, residual, weight, eps))
    return result


def _checked_eps(eps: Any) -> float:
    if not isinstance(eps, numbers.Real):
        raise TypeError(f"eps must be a number, not {eps!r}")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be finite and 0 or more, not {eps}")
    return float(eps)


class _AllReduceRMSNorm(Op):
    name = "all_reduce_rmsnorm"
    twice_differentiable = True
    operands = ("x", "residual", "weight")

    def check(self, site: Site, inputs: Sequence[Spec], eps: Any) -> Checked:
        x, residual, weight = inputs
        for name, spec in zip(self.operands, inputs, strict=True):
            require_dtype(name, spec)
        require_shape("x", x, len(x.shape) > 0, "[..., H]")
        require_shape("residual", residual, residual.shape == x.shape, f"{list(x.shape)} like x")
        require_shape("weight", weight, weight.shape == x.shape[-1:], f"[{x.shape[-1]}]")
        eps = _checked_eps(eps)
        return Checked([x, x], {"eps": eps}, f"{x}, eps={eps}")

    def result(self, call: Call, outputs: Tensors) -> Any:
        return tuple(outputs)

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        return outputs[1], inputs[2]

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        framework, x = node.call.framework, node.call.inputs[0]
        xp, width = framework.namespace, x.shape[-1]
        wide = widened(x.dtype)
        weight = framework.cast(saved[1], wide)
        # As matrices, since Paddle computes on fewer dims than a tensor can have.
        h, grad_normed, grad_h = (
            framework.reshape(framework.cast(framework.dense(tensor), wide), x.matrix)
            for tensor in (saved[0], *grads)
        )

        def mean(tensor: Tensor) -> Tensor:
            return xp.sum(tensor, -1)[..., None] / max(width, 1)

        scale = (mean(h * h) + node.call.params["eps"]) ** -0.5
        unit, grad_unit = h * scale, grad_normed * weight
        grad_h = grad_h + scale * (grad_unit - unit * mean(grad_unit * unit))
        grad_x, grad_h = None, framework.reshape(grad_h, x.shape)
        if node.needs[0]:
            grad_x = all_reduce(framework.cast(grad_h, x.dtype), group=node.group)
        return grad_x, grad_h, xp.sum(grad_normed * unit, 0)


@portable("all_reduce_rmsnorm", eps=Param(1e-6, lambda eps, step: _checked_eps(eps)))
def _reduce_then_normalize(call: Call) -> Runner:
    framework, kernels, x = call.framework, call.kernels, call.inputs[0]
    wide = x.like(dtype=widened(x.dtype))  # the sum must not be rounded before the residual joins
    reduce = call.step("all_reduce", [wide], [wide])
    dtypes = [x.dtype if spec.dtype == x.dtype else wide.dtype for spec in call.inputs[1:]]

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        summand = framework.cast(inputs[0], wide.dtype)
        total = framework.empty(wide) if x == wide else summand
        reduce([summand], [total])
        residual, weight = map(framework.cast, inputs[1:], dtypes)
        kernels.add_rmsnorm(total, residual, weight, call.params["eps"], outputs[0], outputs[1])

    return run


_RMSNORM = _AllReduceRMSNorm()
