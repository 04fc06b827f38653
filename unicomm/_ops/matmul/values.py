"""A fused matmul's operands as the plain matrices that a GEMM takes."""

from __future__ import annotations

import math

from ..._contracts.backend import Call
from ..._contracts.op import Tensors
from ..._contracts.spec import DType, Tensor
from ..formats import Format


def operand_values(
    call: Call, format: Format | None, parts: Tensors, transposed: bool = False
) -> Tensor:
    """An operand as a plain tensor of the type that the GEMM takes."""
    dtype: DType = call.params["compute_dtype"]
    if format:
        tensor = format.dequantize(call.kernels, parts, dtype)
    else:
        tensor = call.framework.cast(parts[0], dtype)
    return call.framework.transpose(as_matrix(call, tensor)) if transposed else tensor


def gathered_values(call: Call, parts: Tensors) -> Tensor:
    """The left factor of `all_gather_matmul`, from what has been gathered."""
    framework, form = call.framework, call.params["form"]
    values = as_matrix(call, operand_values(call, form.format_a, parts))
    if not (form.trans_a and form.format_a):
        return values
    # Each rank's part has yet to be transposed.
    k, m = form.format_a.elements(call.inputs[0]).matrix
    joined = framework.empty(call.inputs[0].like((call.size * m, k), call.params["compute_dtype"]))
    for rank in range(call.size if k and m else 0):
        part = framework.transpose(values[rank * k : (rank + 1) * k])
        framework.copy(joined[rank * m : (rank + 1) * m], part)
    return joined


def as_matrix(call: Call, tensor: Tensor) -> Tensor:
    shape = tuple(tensor.shape)
    if len(shape) == 2:
        return tensor
    framework = call.framework
    return framework.reshape(framework.dense(tensor), (math.prod(shape[:-1]), shape[-1]))
