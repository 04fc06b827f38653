"""All-reduce fused with the residual add and RMSNorm that follow it in a transformer."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

from .._call.checks import keywords, require_dtype, require_shape
from .._call.node import Node
from .._call.run import run
from .._contracts.backend import Call, Runner
from .._contracts.op import Checked, Gradients, Op, Site, Tensors
from .._contracts.params import Param
from .._contracts.spec import Spec, Tensor, widened
from .._registry.steps import Argument, portable
from .collectives import all_reduce
from .formats import QUANTIZABLE, QUANTS, Quantization, quantization
from .params import one_of


def all_reduce_rmsnorm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    quant: str | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    group: Any = None,
) -> tuple[Any, Any]:
    """Sums `x` over the ranks, adds the residual, and applies RMSNorm to each row.

        h = all_reduce(x) + residual
        normed = h / sqrt(mean(h**2, -1) + eps) * (weight + weight_offset)

    16-bit floats are computed in float32, and each result is rounded once.

    Args:
        x: This rank's term, `[..., H]`, of a float type.
        residual: The shape of `x`, of any float type. It is added once, and is not summed.
        weight: `[H]`, of any float type.
        eps: A finite number, 0 or more.
        weight_offset: A finite number, for models that store the weight minus 1.
        quant: "mxfp8", "mxfp8_ceil", "fp8" or "fp8_pow2". `normed` is then returned quantised, as
            an `MXFP8` or `FP8`. The sum itself travels unquantised.
        out: Where to write `(normed, h)`, on all ranks or on none, and not with `quant`. Either
            may be `x` or `residual`.
        group: The ranks that take part. By default, `init()`.

    Returns:
        `(normed, h)`, both in the shape and dtype of `x`.

    Gradient:
        It reaches `x`, `residual` and `weight`. With `quant`, only `h` has one. Each input must
        need a gradient on all ranks or on none.

    Raises:
        TypeError: A tensor is not a float, or `x` is float64 with `quant`.
        ValueError: A shape or a number is not as above.

    Examples:
        >>> x, residual = np.array([[1.0, -2.0]]), np.array([[2.0, 1.0]])
        >>> normed, h = uc.all_reduce_rmsnorm(x, residual, np.ones(2))
        >>> h, normed.round(2)
        (array([[ 4., -3.]]), array([[ 1.13, -0.85]]))
    """
    args = x, residual, weight, eps, weight_offset, quant, out is not None
    result: tuple[Any, Any] = run(_RMSNORM, group, args, out)
    return result


def _checked_eps(eps: Any) -> float:
    if not isinstance(eps, numbers.Real):
        raise TypeError(f"eps must be a number, not {eps!r}")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be finite and 0 or more, not {eps}")
    return float(eps)


def _checked_offset(offset: Any) -> float:
    if not isinstance(offset, numbers.Real):
        raise TypeError(f"weight_offset must be a number, not {offset!r}")
    if not math.isfinite(offset):
        raise ValueError(f"weight_offset must be finite, not {offset}")
    return float(offset)


def _with_offset(call: Call, weight: Tensor) -> Tensor:
    """In the widened dtype, as a 16-bit sum would lose most of a small weight."""
    framework, offset = call.framework, call.params["weight_offset"]
    weight = framework.cast(weight, widened(call.inputs[0].dtype))
    return weight + framework.namespace.full_like(weight, offset) if offset else weight


class _AllReduceRMSNorm(Op):
    name = "all_reduce_rmsnorm"
    twice_differentiable = _repeats_any_runner = True
    in_place = True
    operands = ("x", "residual", "weight")

    def check(
        self,
        site: Site,
        inputs: Sequence[Spec],
        eps: Any,
        offset: Any,
        quant: str | None,
        in_place: bool,
    ) -> Checked:
        x, residual, weight = inputs
        for name, spec in zip(self.operands, inputs, strict=True):
            require_dtype(name, spec)
        require_shape("x", x, len(x.shape) > 0, "[..., H]")
        require_shape("residual", residual, residual.shape == x.shape, f"{list(x.shape)} like x")
        require_shape("weight", weight, weight.shape == x.shape[-1:], f"[{x.shape[-1]}]")
        eps, offset, normed = _checked_eps(eps), _checked_offset(offset), [x]
        if way := quantization(quant):
            if in_place:
                raise ValueError("out cannot be given with quant")
            require_dtype("x", x, QUANTIZABLE, " with quant")
            normed = [*way.format.specs(x)]
        options = keywords(weight_offset=offset or None, quant=quant, out=in_place or None)
        params = {"eps": eps, "weight_offset": offset, "quant": quant, "in_place": in_place}
        return Checked([*normed, x], params, f"{x}, eps={eps}{options}")

    def result(self, call: Call, outputs: Tensors) -> Any:
        if call.params["quant"] and (way := quantization(call.params["quant"])):
            return way.format.pair(*outputs[:2]), *outputs[2:]
        return tuple(outputs)

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        return call.params["quant"] is None or index == 2

    def _takes_none(self, call: Call, index: int) -> bool:
        return index == 1 and not call.params["quant"]  # a model's last `h` is unused

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        return () if call.params["quant"] else (outputs[1], inputs[2])

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        framework, x = node.call.framework, node.call.inputs[0]
        if node.call.params["quant"]:
            grad_x = all_reduce(grads[2], group=node.group) if node.needs[0] else None
            return grad_x, grads[2], None
        # `h`, the weight, the gradient of `normed`, and that of `h` if it has one.
        tensors = [*saved, *(grad for grad in grads if grad is not None)]
        grad_h, grad_weight = _in_one_pass(node, tensors) or _by_formula(node.call, tensors)
        grad_x = None
        if node.needs[0]:
            grad_x = all_reduce(framework.cast(grad_h, x.dtype), group=node.group)
        return grad_x, grad_h, grad_weight


def _in_one_pass(node: Node, tensors: Tensors) -> Tensors | None:
    """A kernel has no derivative, no tool sees it, and it rounds too much for a wider residual."""
    framework, (x, residual, _) = node.call.framework, node.call.inputs
    if node.is_recorded or residual.dtype != x.dtype or not x.numel:
        return None
    tensors, watching = framework.intercept(tensors)
    if watching:
        return None
    h, weight, grad_normed, *rest = map(framework.dense, tensors)
    grad_h = rest[0] if rest else None
    if node.call.inputs[2].dtype != x.dtype:
        weight = framework.cast(weight, widened(x.dtype))
    offset, eps = node.call.params["weight_offset"], node.call.params["eps"]
    return node.call.kernels.rmsnorm_backward(h, grad_normed, grad_h, weight, offset, eps)


def _by_formula(call: Call, tensors: Tensors) -> Tensors:
    framework, x, xp = call.framework, call.inputs[0], call.framework.namespace
    # As matrices, since Paddle computes on fewer dims than a tensor can have.
    h, grad_normed, *grad_h = (
        framework.reshape(framework.cast(framework.dense(tensor), widened(x.dtype)), x.matrix)
        for tensor in (tensors[0], *tensors[2:])
    )

    def mean(tensor: Tensor) -> Tensor:
        return xp.sum(tensor, -1)[..., None] / max(x.shape[-1], 1)

    scale = (mean(h * h) + call.params["eps"]) ** -0.5
    unit, grad_unit = h * scale, grad_normed * _with_offset(call, tensors[1])
    total = sum(grad_h, scale * (grad_unit - unit * mean(grad_unit * unit)))
    return framework.reshape(total, x.shape), xp.sum(grad_normed * unit, 0)


@portable(
    "all_reduce_rmsnorm",
    eps=Argument(1e-6, lambda eps, step: _checked_eps(eps)),
    weight_offset=Param(0.0, lambda offset, step: _checked_offset(offset)),
    quant=one_of("quant", QUANTS),
    in_place=Param(False),
)
def _in_steps(call: Call) -> Runner:
    way = quantization(call.params["quant"])
    return _normalize_then_quantize(call, way) if way else _reduce_then_normalize(call)


def _normalize_then_quantize(call: Call, way: Quantization) -> Runner:
    x, kernels = call.inputs[0], call.kernels
    normalize = call.step(call.op, call.inputs, [x, x], **{**call.params, "quant": None})

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        (data, scales, h), normed = outputs, kernels.empty(x)
        normalize(inputs, [normed, h])
        way.quantize_into(kernels, normed, data, scales)

    return run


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
        if call.params["in_place"]:  # the kernels may write before they have read
            residual, weight = (_copy_of(call, each) for each in (residual, weight))
        if call.params["weight_offset"]:
            weight = _with_offset(call, weight)
        kernels.add_rmsnorm(total, residual, weight, call.params["eps"], outputs[0], outputs[1])

    return run


def _copy_of(call: Call, tensor: Tensor) -> Tensor:
    call.framework.copy(copy := call.framework.empty(call.framework.spec(tensor)), tensor)
    return copy


_RMSNORM = _AllReduceRMSNorm()
