"""The styles' Linears on this rank's tensors, with the sequence first and `[out, in]` weights.

A style meets its modules one at a time, so it cannot give `all_gather_matmul` the weights of q, k
and v at once. Here the first Linear gathers as it multiplies, and later ones use its rows.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import unicomm as uc
from _unicomm_shared.layers import replicas
from unicomm.plugin import Tensor, framework_of

from ._toolkit import TorchToolkit

_KIT = TorchToolkit()


@dataclass
class _Gathered:
    """A group's latest gather."""

    #: The tensor that the model passed, and all else that must be the same for its rows to serve.
    source: weakref.ref[Tensor]
    conditions: tuple[Any, ...]
    rows: Tensor
    terms: _Terms
    #: The ids of the Linears that have used it. One that comes again begins another pass.
    users: set[int] = field(default_factory=set)


#: By backward pass: the gradient of each Linear's output, and its weight.
_Terms = dict[int, list[tuple[Tensor, Tensor]]]

_latest: dict[uc.Group, _Gathered] = {}


def gather_linear(
    group: uc.Group,
    user: object,
    source: Tensor,
    layout: object,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """`all_gather(x) @ weight.T + bias`, where `x` is this rank's part of `source` in `layout`."""
    # An inference tensor does not count its changes.
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or source.is_inference():
        return uc.all_gather_matmul(x, weight, bias=bias, trans_b=True, group=group)
    conditions = layout, *_conditions(source, x)
    x, weight, bias = _autocast(x, weight, bias)
    latest = _latest.get(group)
    if (
        latest
        and latest.source() is source
        and latest.conditions == conditions
        and id(user) not in latest.users
        and latest.rows.dtype == x.dtype
    ):
        multiply = functools.partial(torch.nn.functional.linear, latest.rows, weight, bias)
    else:
        with torch.no_grad():
            product, rows = uc.all_gather_matmul(
                x, weight, bias=bias, trans_b=True, return_gathered=True, group=group
            )
        terms: _Terms = {}
        rows = _Gather.apply(rows.detach, group, terms, x)
        reference = weakref.ref(source, lambda _: _latest.pop(group, None))
        latest = _latest[group] = _Gathered(reference, conditions, rows, terms)
        multiply = product.detach
    follows = bool(latest.users)
    latest.users.add(id(user))
    return _Multiply.apply(multiply, latest.terms, follows, latest.rows, weight, bias)


def linear_scatter(group: uc.Group, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`reduce_scatter(x @ weight.T) + bias`, for a bias that all ranks hold alike."""
    if bias is None or not bias.requires_grad:
        return uc.matmul_reduce_scatter(x, weight, bias=bias, trans_b=True, group=group)
    return _ScatterWithBias.apply(group, *_autocast(x, weight, bias))


def _conditions(source: Tensor, x: Tensor) -> tuple[Any, ...]:
    # A checkpoint has its own hooks. Its recomputation could not repeat a use of rows from outside.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    stream = None if x.is_cpu or x.is_meta else torch.accelerator.current_stream(x.device)
    return source._version, x._version, x.requires_grad and torch.is_grad_enabled(), hooks, stream


def _autocast(*operands: Tensor | None) -> Any:
    framework = framework_of(operands[0])
    return framework.autocast(operands) if framework else operands


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad.flatten(0, -2).T @ x.flatten(0, -2)


class _Gather(torch.autograd.Function):  # type: ignore[misc]
    """Its backward pass follows those of all its Linears, and is one fused op for them."""

    @staticmethod
    def forward(
        ctx: Any, rows: Callable[[], Tensor], group: uc.Group, terms: _Terms, x: Tensor
    ) -> Tensor:
        ctx.group, ctx.terms = group, terms
        ctx.set_materialize_grads(False)
        return rows()

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor | None) -> tuple[Tensor | None, ...]:
        _latest.pop(ctx.group, None)  # an optimizer may now change the source, and not count it
        grad = None
        if terms := ctx.terms.pop(torch._C._current_graph_task_id(), None):
            grads, weights = zip(*terms, strict=True)
            joined = terms[0] if len(terms) == 1 else (torch.cat(grads, -1), torch.cat(weights))
            grad = uc.matmul_reduce_scatter(*joined, group=ctx.group)
        if of_rows is not None:  # only in a second derivative
            more = uc.reduce_scatter(of_rows, group=ctx.group)
            grad = more if grad is None else grad + more
        return None, None, None, grad


class _Multiply(torch.autograd.Function):  # type: ignore[misc]
    """It leaves the gradient of the rows to `_Gather`."""

    @staticmethod
    def forward(
        ctx: Any,
        multiply: Callable[[], Tensor],
        terms: _Terms,
        follows: bool,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.terms, ctx.follows = terms, follows
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return multiply().detach()  # autograd would not let a view be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        *_, needs_rows, needs_weight, needs_bias = ctx.needs_input_grad
        if needs_rows:
            # A later Linear's weight gets its gradient first, and a hook may then step or free it.
            term = grad, weight.clone() if ctx.follows else weight
            ctx.terms.setdefault(torch._C._current_graph_task_id(), []).append(term)
        of_weight = _weight_gradient(grad, rows) if needs_weight else None
        of_bias = grad.flatten(0, -2).sum(0) if needs_bias else None
        return None, None, None, None, of_weight, of_bias


class _ScatterWithBias(torch.autograd.Function):  # type: ignore[misc]
    """The bias's gradient comes from the gathered gradient. The op's would need an all-reduce."""

    @staticmethod
    def forward(ctx: Any, group: uc.Group, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.group = group
        ctx.save_for_backward(x, weight)
        return uc.matmul_reduce_scatter(x, weight, bias=bias, trans_b=True, group=group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, whole = uc.all_gather_matmul(grad, weight, return_gathered=True, group=ctx.group)
        if torch.is_grad_enabled():  # through `whole`, a second derivative would count W times
            of_bias = replicas.sum_parts(_KIT, ctx.group, grad.flatten(0, -2).sum(0))
        else:
            of_bias = whole.flatten(0, -2).sum(0)
        return None, of_x, _weight_gradient(whole, x) if ctx.needs_input_grad[2] else None, of_bias
