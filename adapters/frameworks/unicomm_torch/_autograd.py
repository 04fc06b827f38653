from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unicomm.plugin import Framework, GradientNode, Node, Tensor

_Gradients = Callable[[], Sequence[Tensor | None]]


class Bridge(torch.autograd.Function):  # type: ignore[misc]
    """Records any unicomm op in torch's graph."""

    @staticmethod
    def forward(ctx: Any, node: GradientNode, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = node.forward(inputs)
        ctx.node = node
        if saved:
            ctx.save_for_backward(*saved)
        if constants := node.constants(outputs):
            ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # may rerun a checkpointed forward, under its own autocast
        # Some derivatives, such as that of sgn, are zeros with no memory behind them.
        grads = tuple(None if grad is None or grad._is_zerotensor() else grad for grad in grads)
        with torch._C._DisableAutocast():
            return None, *_backward(ctx.node, saved, grads, ctx.needs_input_grad[1:])


#: `Bridge.apply` outside torch.func, for which alone its Python part is needed.
apply_plainly = super(torch.autograd.Function, Bridge).apply


def _backward(
    node: GradientNode, saved: Sequence[Tensor], grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    if not torch.is_grad_enabled():  # it is only under `create_graph`
        return node.backward(saved, grads, needs)
    if isinstance(node, Node) and (recorded := node.recorded_with(_Recording)):
        return recorded.backward(saved, grads, needs)
    # With torch's `once_differentiable`, `autograd.grad` would take the derivative for zero.
    compute = functools.partial(node.backward, saved, grads, needs)
    return _Last.apply(node.name, compute, *saved, *grads)  # type: ignore[no-any-return]


@functools.cache  # unicomm keeps kernels for each framework object
class _Recording:
    """The framework, with forms that autograd follows for the methods that it would lose."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework

    def __getattr__(self, name: str) -> Any:
        return getattr(self._framework, name)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def join_columns(self, matrix: Tensor, blocks: Sequence[Tensor]) -> None:
        matrix.copy_(torch.cat([*blocks], 1))

    def dense(self, tensor: Tensor) -> Tensor:
        return tensor.resolve_conj().resolve_neg().contiguous()

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        wide = torch.promote_types(a.dtype, out.dtype)
        product = a.to(wide) @ b.to(wide)
        out.copy_(product if bias is None else product + bias)


class _Last(torch.autograd.Function):  # type: ignore[misc]
    """`compute()`, which cannot be differentiated with respect to its `sources`."""

    @staticmethod
    def forward(
        ctx: Any, op: str, compute: _Gradients, *sources: Tensor | None
    ) -> Sequence[Tensor | None]:
        ctx.op = op
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            f"{ctx.op}: there are no second derivatives under torch.compile, of moe_mlp, "
            "or of a plugin's op that is not twice_differentiable"
        )
