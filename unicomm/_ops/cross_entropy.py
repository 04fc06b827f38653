"""The cross-entropy of logits whose classes are divided among the ranks, with no copy of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._call.checks import require_dtype, require_shape
from .._call.node import Node
from .._call.run import run
from .._contracts.arguments import integer
from .._contracts.backend import Call, Runner
from .._contracts.kernels import IGNORED
from .._contracts.op import Checked, Gradients, Op, Site, Tensors
from .._contracts.params import Param
from .._contracts.spec import INT32, INT64, Spec, Tensor, widened
from .._registry.steps import portable
from .collectives import all_reduce


def divided_cross_entropy(
    logits: Tensor, target: Tensor, widths: Tensor, ignore_index: int, *, group: Any = None
) -> Tensor:
    """Collective. Each token's loss in float32 or wider, and 0 where its target is `ignore_index`.

    `logits` is `[..., V]` with V above 0, `target` int64 `[...]`, and `widths` holds each rank's V
    as int64. Every rank gets the same loss. Unlike other results it counts once, and not once for
    each rank: every rank must give it the same, whole gradient.
    """
    return run(_CROSS_ENTROPY, group, (logits, target, widths, ignore_index))


class _CrossEntropy(Op):
    name = "cross_entropy"
    operands = ("logits", "target", "widths")
    twice_differentiable = _repeats_any_runner = True

    def check(self, site: Site, inputs: Sequence[Spec], *values: Any) -> Checked:
        (logits, target, widths), ignored = inputs, integer("ignore_index", values[0])
        require_dtype("logits", logits)
        has_classes = len(logits.shape) > 0 and logits.shape[-1] > 0
        require_shape("logits", logits, has_classes, "[..., V] with V above 0")
        tokens = logits.shape[:-1]
        for name, spec, shape in (("target", target, tokens), ("widths", widths, (site.size,))):
            require_dtype(name, spec, [INT64])
            require_shape(name, spec, spec.shape == shape, str(list(shape)))
        if not -(2**63) <= ignored < 2**63:
            raise ValueError(f"ignore_index={ignored} does not fit int64")
        loss = logits.like(tokens, widened(logits.dtype))
        # After the loss, the peaks, totals and columns that the kernels keep for the gradient.
        vector = loss.like([loss.numel])
        outputs = loss, vector, vector, vector.like(dtype=INT32)
        return Checked(outputs, {"ignore_index": ignored}, f"{loss}, ignore_index={ignored}")

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        return index == 0

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[0], *outputs[1:]

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        call = node.call
        logits, peaks, totals, columns, grad = map(call.framework.dense, (*saved, grads[0]))
        if node.is_recorded:
            return _by_formula(node, logits, peaks, columns, grad), None, None
        out = call.kernels.empty(call.inputs[0])
        call.kernels.cross_entropy_backward(logits, peaks, totals, columns, grad, out)
        return out, None, None


def _by_formula(node: Node, logits: Tensor, peaks: Tensor, columns: Tensor, grad: Tensor) -> Tensor:
    framework, spec = node.call.framework, node.call.inputs[0]
    xp, (rows, width) = framework.namespace, spec.matrix
    counts, shifted = (columns != IGNORED)[:, None], logits.reshape([rows, width]) - peaks[:, None]
    powers = xp.exp(xp.where(counts, shifted, xp.zeros_like(shifted)))
    softmax = powers / all_reduce(xp.sum(powers, -1), group=node.group)[:, None]
    is_chosen = framework.from_ints(range(width), spec.device) == columns[:, None]
    grad = run(_USE_IN_PARTS, node.group, (grad,)).reshape([rows, 1])
    return (xp.where(is_chosen, softmax - 1, softmax) * (grad * counts)).reshape(spec.shape)


class _UseInParts(Op):
    """A copy of a tensor that counts once, for work of which each rank does a part."""

    name = "use_in_parts"

    def check(self, site: Site, inputs: Sequence[Spec], *values: Any) -> Checked:
        return Checked(inputs, {}, str(inputs[0]))

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        return [all_reduce(grads[0], group=node.group)]


@portable("use_in_parts")
def _copy(call: Call) -> Runner:
    return lambda inputs, outputs: call.framework.copy(outputs[0], inputs[0])


@portable("cross_entropy", ignore_index=Param(-100))
def _gather_terms(call: Call) -> Runner:
    kernels, ignored, (rows,) = call.kernels, call.params["ignore_index"], call.outputs[1].shape
    own, everyone = (call.outputs[1].like([ranks, 3, rows]) for ranks in (1, call.size))
    gather = call.step("all_gather", [own], [everyone])
    new_terms, new_all_terms = map(call.framework.allocator, (own, everyone))

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        (logits, target, widths), (loss, peaks, totals, columns) = inputs, outputs
        all_terms = terms = new_terms()
        kernels.softmax_terms(logits, target, widths, call.rank, ignored, terms, columns)
        if call.size > 1:
            gather([terms], [all_terms := new_all_terms()])
        kernels.merge_softmax_terms(all_terms, columns, loss, peaks, totals)

    return run


_CROSS_ENTROPY, _USE_IN_PARTS = _CrossEntropy(), _UseInParts()
