"""A call of `all_gather_matmul` with several weights, seen as one usual call for each.

Its inputs are a's tensors, and then each weight's tensors and its bias. Its outputs are the
products, and then the gathered tensors. `params["forms"]` has the `Operands` of each weight.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from ..._contracts.backend import Call
from ..._contracts.op import Tensors
from ..._contracts.spec import Tensor
from ..._registry.steps import Options, operand_options
from .operands import Operands

T = TypeVar("T")


@operand_options("all_gather_matmul")
def _several_option(call: Call) -> Options:
    if "forms" in call.params:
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


def joined(call: Call, matrices: Tensors, dim: int) -> Tensor:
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
