"""The portable forms of the fused matmuls: a collective and the framework's GEMM."""

from __future__ import annotations

from collections.abc import Callable

from ..._contracts.backend import Call, Runner
from ..._contracts.op import Tensors
from ..._contracts.spec import BFLOAT16, Tensor
from ..._registry.steps import declare_step, portable
from ..formats import fp8
from ..params import a_count
from .operands import GATHER_PARAMS, SCATTER_PARAMS
from .values import as_matrix, gathered_values, operand_values

# Steps that move rows while the GEMM works on others. docs/plugins.md has their contracts.
declare_step("gather_ahead", columns=a_count("columns", 0, default=0))
declare_step("scatter_behind")


@portable("all_gather_matmul", **GATHER_PARAMS)
def _gather_then_multiply(call: Call) -> Runner:
    framework, form = call.framework, call.params["form"]
    product, *gathered = call.outputs
    shards = [spec.resized(0, spec.shape[0] // call.size) for spec in gathered]
    if shards[0].numel and not form.quantized_a:
        shard, whole = ([spec.like(spec.matrix)] for spec in (shards[0], gathered[0]))
        if call.has_step("gather_ahead", shard, whole):
            ahead = call.step("gather_ahead", shard, whole, columns=product.shape[-1])
            return _multiply_as_rows_arrive(call, ahead)
    gather, in_fp8 = call.step("all_gather", shards, gathered), _fp8_gemm(call)
    is_flat, whole_matrix, product_matrix = (
        len(product.shape) == 2,
        gathered[0].matrix,
        product.matrix,
    )

    def run_plain(inputs: Tensors, outputs: list[Tensor]) -> None:
        out, a = outputs
        gather([framework.dense(inputs[0])], [a])
        if not is_flat:
            a, out = framework.reshape(a, whole_matrix), framework.reshape(out, product_matrix)
        b = framework.transpose(inputs[1]) if form.trans_b else inputs[1]
        framework.matmul(a, b, out, *inputs[2:])

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        a, b, bias = form.split(inputs)
        gather(_shard(call, a), outputs[1:])
        out = as_matrix(call, outputs[0])
        if in_fp8:
            in_fp8(*(as_matrix(call, part) for part in outputs[1:]), *b, out)
            if bias is not None:
                framework.add_to(out, bias)
        else:
            framework.matmul(gathered_values(call, outputs[1:]), _right(call, b), out, bias)

    return run_plain if _is_plain(call) else run


def _multiply_as_rows_arrive(call: Call, gather: Runner) -> Runner:
    """`gather` calls its second input for each run of rows, once the stream has them."""
    framework, form = call.framework, call.params["form"]

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        a, b, bias = form.split(inputs)
        right = _right(call, b)
        product, gathered = (as_matrix(call, output) for output in outputs)

        def multiply(rows: slice) -> None:
            framework.matmul(operand_values(call, [gathered[rows]]), right, product[rows], bias)

        gather([as_matrix(call, *_shard(call, a)), multiply], [gathered])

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
    new_product, in_fp8 = framework.allocator(partial), _fp8_gemm(call)
    is_flat, a_matrix, product_matrix = (
        len(partial.shape) == 2,
        call.inputs[0].matrix,
        partial.matrix,
    )

    def run_plain(inputs: Tensors, outputs: list[Tensor]) -> None:
        a = inputs[0]
        out = product = new_product()
        if not is_flat:
            a = framework.reshape(framework.dense(a), a_matrix)
            out = framework.reshape(product, product_matrix)
        framework.matmul(a, framework.transpose(inputs[1]) if form.trans_b else inputs[1], out)
        scatter([product], outputs)
        if form.has_bias:
            framework.add_to(outputs[0], inputs[2])

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        a, b, bias = form.split(inputs)
        product = new_product()
        out = as_matrix(call, product)
        if in_fp8:
            gemm, left, right = in_fp8, [as_matrix(call, part) for part in a], b
        else:
            values = as_matrix(call, operand_values(call, a, form.trans_a))
            gemm, left, right = framework.matmul, [values], [_right(call, b)]
        total = outputs[0] if share == result else framework.empty(share)
        if overlaps:
            scatter(
                [out, lambda rows: gemm(*(part[rows] for part in left), *right, out[rows])],
                [as_matrix(call, total)],
            )
        else:
            gemm(*left, *right, out)
            scatter([product], [total])
        if bias is not None:
            framework.add_to(total, bias)
        if share != result:
            framework.copy(outputs[0], framework.cast(total, result.dtype))

    return run_plain if _is_plain(call) and share == result and not overlaps else run


def _is_plain(call: Call) -> bool:
    """The usual call, whose operands need no preparing. Small GEMMs notice each step."""
    form = call.params["form"]
    return not (form.quantized_a or form.quantized_b or form.trans_a)


def _fp8_gemm(call: Call) -> Callable[..., None] | None:
    """Such a GEMM adds with fewer bits than float32 has, which only a bfloat16 result hides."""
    form, product = call.params["form"], call.params.get("partial", call.outputs[0])
    is_blocked_along_k = form.trans_b and not form.trans_a
    if form.formats != [fp8.FORMAT] * 2 or not is_blocked_along_k or product.dtype != BFLOAT16:
        return None
    b = form.split(call.inputs)[1][0]
    return call.framework.fp8_gemm(b) if product.numel and b.numel else None


def _shard(call: Call, a: Tensors) -> list[Tensor]:
    """This rank's `a` as it travels."""
    framework, form = call.framework, call.params["form"]
    if form.trans_a and not form.quantized_a:
        a = [framework.transpose(as_matrix(call, a[0]))]
    return [*map(framework.dense, a)]


def _right(call: Call, b: Tensors) -> Tensor:
    return as_matrix(call, operand_values(call, b, call.params["form"].trans_b))
