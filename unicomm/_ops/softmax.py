"""What a cross-entropy needs of one rank's logits, with no copy of them in either pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._call.checks import require_dtype, require_shape
from .._call.node import Node
from .._call.run import run
from .._contracts.backend import Call, Runner
from .._contracts.op import Checked, Gradients, Op, Site, Tensors
from .._contracts.spec import INT32, Spec, Tensor, widened
from .._registry.steps import portable


def softmax_terms(logits: Tensor, columns: Tensor, chosen: Tensor, *, group: Any = None) -> Any:
    """Collective, though nothing travels: each row's `(peak, sum(exp(logits - peak)), chosen)`.

    `logits` is `[T, V]`, with V above 0, and the rest are `[T]`. The results are float32 or wider.
    The peak is a constant, and no logit exceeds it. `chosen` holds the values at the int32
    `columns`. It comes back with a gradient that reaches them, as a part of the sum's.
    """
    return run(_TERMS, group, (logits, columns, chosen))


class _SoftmaxTerms(Op):
    name = "softmax_terms"
    operands = ("logits", "columns", "chosen")
    twice_differentiable = True

    def check(self, site: Site, inputs: Sequence[Spec], *values: Any) -> Checked:
        logits, columns, chosen = inputs
        require_dtype("logits", logits)
        require_shape("logits", logits, len(logits.shape) == 2 and logits.shape[1] > 0, "[T, V]")
        vector = logits.like(logits.shape[:1], widened(logits.dtype))
        for name, spec, dtype in (("columns", columns, INT32), ("chosen", chosen, vector.dtype)):
            require_dtype(name, spec, [dtype])
            require_shape(name, spec, spec.shape == vector.shape, str(list(vector.shape)))
        return Checked([vector] * 3, {}, str(vector))

    def result(self, call: Call, outputs: Tensors) -> Any:
        return tuple(outputs)

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        return index > 0

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[0], outputs[0], inputs[1]

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        call, framework = node.call, node.call.framework
        logits, peaks, columns = map(framework.dense, saved)
        scales, addends = map(framework.dense, grads[1:])
        if node.is_recorded:
            xp, numbers = (
                framework.namespace,
                framework.from_ints(range(logits.shape[1]), call.device),
            )
            grad = xp.exp(logits - peaks[:, None]) * scales[:, None]
            return grad + (numbers == columns[:, None]) * addends[:, None], None, None
        grad = call.kernels.empty(call.inputs[0])
        call.kernels.sum_exponentials_backward(logits, peaks, scales, columns, addends, grad)
        return grad, None, None


@portable("softmax_terms")
def _by_kernel(call: Call) -> Runner:
    kernels = call.kernels

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        kernels.sum_exponentials(inputs[0], *outputs[:2])
        call.framework.copy(outputs[2], inputs[2])

    return run


_TERMS = _SoftmaxTerms()
