"""The forms that tokens take: a matrix, data with its scales, or a tuple of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._call.checks import require_shape
from ..._contracts.op import Gradients, Tensors
from ..._contracts.spec import Spec
from ..formats import Format, format_of

#: None for a matrix.
Form = Format | type[tuple[Any, ...]] | None


def unpack(x: Any) -> tuple[Tensors, Form]:
    if not isinstance(x, (tuple, list)):
        return (x,), None
    if not x:
        raise ValueError("x must hold at least one tensor")
    return x, format_of(x) or tuple


def pack(tensors: Tensors, form: Form) -> Any:
    if form is None:
        return tensors[0]
    return form.pair(*tensors) if isinstance(form, Format) else tuple(tensors)


def names(count: int, form: Form) -> list[str]:
    if form is None:
        return ["x"]
    return ["x.data", "x.scales"] if isinstance(form, Format) else [f"x[{i}]" for i in range(count)]


def require_tokens(payloads: Sequence[Spec], form: Form) -> int:
    """Returns T."""
    labels, first = names(len(payloads), form), payloads[0]
    if form is tuple:
        require_shape(labels[0], first, len(first.shape) > 0, "[T, ...]")
    else:
        require_shape(labels[0], first, len(first.shape) == 2, "[T, H]")
    if isinstance(form, Format):
        form.require("x", *payloads)
    tokens = first.shape[0]
    for label, spec in zip(labels[1:], payloads[1:], strict=True):
        fits = len(spec.shape) > 0 and spec.shape[0] == tokens
        require_shape(label, spec, fits, f"[{tokens}, ...]")
    return tokens


def text(payloads: Sequence[Spec], form: Form) -> str:
    """What all ranks must agree on."""
    listed = ", ".join(spec.text(0) for spec in payloads)
    if form is None:
        return listed
    return f"{form.pair.__name__ if isinstance(form, Format) else ''}({listed})"


def present(grads: Gradients) -> Tensors:
    return [grad for grad in grads if grad is not None]


def in_place_of(grads: Gradients, returned: Tensors) -> Gradients:
    """`returned` has a tensor for each of the `present` gradients."""
    remaining = iter(returned)
    return [None if grad is None else next(remaining) for grad in grads]


def have_equal_rows(specs: Sequence[Spec]) -> bool:
    return len({spec.shape[0] for spec in specs}) == 1
