"""The portable forms of the fused matmuls: a collective and the framework's GEMM."""

from __future__ import annotations

import math

from ..._contracts.backend import Call, Runner
from ..._contracts.op import Tensors
from ..._contracts.spec import DType, Tensor
from ..._registry.steps import declare_step, portable
from ..formats import format_of_scales
from .operands import GATHER_PARAMS, SCATTER_PARAMS

# Steps that move rows while the GEMM works on others. docs/plugins.md has their contracts.
declare_step("gather_ahead")
declare_step("scatter_behind")


@portable("all_gather_matmul", **GATHER_PARAMS)
def _gather_then_multiply(call: Call) -> Runner:
    framework, form = call.framework, call.params["form"]
    product, *gathered = call.outputs
    rows = product.shape[0] // call.size
    shards = [spec.resized(0, rows) for spec in gathered]
    matrices = [[spec.like(spec.matrix)] for spec in (shards[0], gathered[0])]
    if shards[0].numel and not form.quantized_a and call.has_step("gather_ahead", *matrices):
        return _multiply_as_rows_arrive(call, call.step("gather_ahead", *matrices))
    gather = call.step("all_gather", shards, gathered)

    def run_plain(inputs: Tensors, outputs: list[Tensor]) -> None:
        gather([framework.dense(inputs[0])], outputs[1:])
        b = framework.transpose(inputs[1]) if form.trans_b else inputs[1]
        framework.matmul(outputs[1], b, outputs[0], *inputs[2:])

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        a, b, bias = form.split(inputs)
        gather(
            [framework.dense(framework.transpose(t) if form.trans_a else t) for t in a], outputs[1:]
        )
        left, right = (
            as_matrix(call, operand_values(call, outputs[1:])),
            operand_values(call, b, form.trans_b),
        )
        framework.matmul(left, right, as_matrix(call, outputs[0]), bias)

    return run_plain if _is_plain(call) else run


def _multiply_as_rows_arrive(call: Call, gather: Runner) -> Runner:
    """`gather` calls its second input for each run of rows, once the stream has them."""
    framework, form = call.framework, call.params["form"]

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        a, b, bias = form.split(inputs)
        right = operand_values(call, b, form.trans_b)
        product, gathered = (as_matrix(call, output) for output in outputs)

        def multiply(rows: slice) -> None:
            framework.matmul(operand_values(call, [gathered[rows]]), right, product[rows], bias)

        shard = framework.dense(framework.transpose(a[0]) if form.trans_a else a[0])
        gather([as_matrix(call, shard), multiply], [gathered])

    return run


@portable("matmul_reduce_scatter", **SCATTER_PARAMS)
def _multiply_then_scatter(call: Call) -> Runner:
    framework, form, partial = call.framework, call.params["form"], call.params["partial"]
    (result,) = call.outputs
    share = result.like(dtype=partial.dtype)
    matrices = [[spec.like(spec.matrix)] for spec in (partial, share)]
    # This step calls its second input to fill each run of rows, and sends it while the next fills.
    overlaps = share.numel > 0 and call.has_step("scatter_behind", *matrices)
    if overlaps:
        scatter = call.step("scatter_behind", *matrices)
    else:
        scatter = call.step("reduce_scatter", [partial], [share])

    def run_plain(inputs: Tensors, outputs: list[Tensor]) -> None:
        product = framework.empty(partial)
        framework.matmul(
            inputs[0], framework.transpose(inputs[1]) if form.trans_b else inputs[1], product
        )
        scatter([product], outputs)
        if form.has_bias:
            framework.add_to(outputs[0], inputs[2])

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        a, b, bias = form.split(inputs)
        product = framework.empty(partial.like(partial.matrix))
        left, right = (
            as_matrix(call, operand_values(call, a, form.trans_a)),
            operand_values(call, b, form.trans_b),
        )
        total = outputs[0] if share == result else framework.empty(share)
        if overlaps:
            scatter(
                [product, lambda rows: framework.matmul(left[rows], right, product[rows])],
                [as_matrix(call, total)],
            )
        else:
            framework.matmul(left, right, product)
            scatter([framework.reshape(product, partial.shape)], [total])
        if bias is not None:
            framework.add_to(total, bias)
        if share != result:
            framework.copy(outputs[0], framework.cast(total, result.dtype))

    return run_plain if _is_plain(call) and share == result and not overlaps else run


def _is_plain(call: Call) -> bool:
    """The usual call, whose operands need no preparing. Small GEMMs notice each step."""
    form = call.params["form"]
    return len(call.inputs[0].shape) == 2 and not (
        form.quantized_a or form.quantized_b or form.trans_a
    )


def operand_values(call: Call, parts: Tensors, transposed: bool = False) -> Tensor:
    """An operand as a plain tensor of the type that the GEMM takes."""
    dtype: DType = call.params["compute_dtype"]
    if len(parts) == 2:
        format = format_of_scales(call.framework.spec(parts[1]))
        tensor = format.dequantize(call.kernels, parts, dtype)
    else:
        tensor = call.framework.cast(parts[0], dtype)
    return call.framework.transpose(tensor) if transposed else tensor


def as_matrix(call: Call, tensor: Tensor) -> Tensor:
    shape = tuple(tensor.shape)
    if len(shape) == 2:
        return tensor
    framework = call.framework
    return framework.reshape(framework.dense(tensor), (math.prod(shape[:-1]), shape[-1]))
