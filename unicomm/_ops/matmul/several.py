"""A call of `all_gather_matmul` with several weights, seen as one usual call for each.

Its inputs are a's tensors, and then each weight's tensors and its bias. Its outputs are the
products, and then the gathered tensors. `params["forms"]` has the `Operands` of each weight.

Its gradient is a `matmul_reduce_scatter` of a sum of `params["terms"]` products. The inputs of that
are each term's `a`, and then each one's `b`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from ..._contracts.backend import Call
from ..._contracts.op import Tensors
from ..._contracts.spec import Spec, Tensor
from ..._registry.steps import Options, operand_options
from .operands import Operands
from .values import as_matrix

T = TypeVar("T")


@operand_options("all_gather_matmul", "matmul_reduce_scatter")
def _several_option(call: Call) -> Options:
    if "forms" in call.params or "terms" in call.params:
        yield "several_weights", True


def inputs_by_weight(forms: Sequence[Operands], inputs: Sequence[T]) -> list[list[T]]:
    start = 1 + forms[0].quantized_a
    a, found = inputs[:start], []
    for form in forms:
        end = start + 1 + form.quantized_b + form.has_bias
        found.append([*a, *inputs[start:end]])
        start = end
    return found


def outputs_by_weight(forms: Sequence[Operands], outputs: Sequence[T]) -> list[list[T]]:
    return [[product, *outputs[len(forms) :]] for product in outputs[: len(forms)]]


def calls_by_weight(call: Call) -> list[Call]:
    params = dict(call.params)
    forms = params.pop("forms")
    specs = inputs_by_weight(forms, call.inputs), outputs_by_weight(forms, call.outputs)
    return [
        dataclasses.replace(call, inputs=inputs, outputs=outputs, params={**params, "form": form})
        for form, inputs, outputs in zip(forms, *specs, strict=True)
    ]


def halves(terms: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    return terms[: len(terms) // 2], terms[len(terms) // 2 :]


def specs_as_one_product(terms: Sequence[Spec], trans_b: bool) -> list[Spec]:
    lefts, (b, *_) = halves(terms)
    inner = sum(a.shape[-1] for a in lefts)
    return [lefts[0].like((*lefts[0].shape[:-1], inner)), b.resized(int(trans_b), inner)]


def as_one_product(call: Call, terms: Tensors, trans_b: bool) -> list[Tensor]:
    """Side by side along K, the terms' operands give their sum."""
    lefts, rights = halves(terms)
    a = _joined(call, [as_matrix(call, left) for left in lefts], 1)
    a = call.framework.reshape(a, (*lefts[0].shape[:-1], a.shape[1]))
    return [a, _joined(call, rights, int(trans_b))]


def _joined(call: Call, matrices: Tensors, dim: int) -> Tensor:
    framework = call.framework
    whole = framework.spec(matrices[0]).resized(dim, sum(m.shape[dim] for m in matrices))
    result, start = framework.empty(whole), 0
    matrices = [matrix for matrix in matrices if 0 not in matrix.shape]
    if dim == 1 and matrices:
        framework.join_columns(result, [*map(framework.dense, matrices)])
        return result
    for matrix in matrices:
        framework.copy(result[start : start + matrix.shape[0]], matrix)
        start += matrix.shape[0]
    return result
