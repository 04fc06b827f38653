"""The portable forms of the fused matmuls: a collective and the framework's GEMM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ..._contracts.backend import Call, Runner
from ..._contracts.op import Tensors
from ..._contracts.spec import BFLOAT16, FLOAT32, Tensor
from ..._registry.steps import declare_step, portable
from ..formats import fp8
from ..params import a_count
from .operands import GATHER_PARAMS, SCATTER_PARAMS
from .several import (
    as_one_product,
    calls_by_weight,
    halves,
    inputs_by_weight,
    outputs_by_weight,
    specs_as_one_product,
)
from .values import as_matrix, gathered_values, operand_values

# Steps that move rows while the GEMM works on others. docs/reference/steps.md has their contracts.
declare_step("gather_ahead", columns=a_count("columns", 0, default=0))
declare_step("scatter_behind", inner=a_count("inner", 0, default=0))


@portable("all_gather_matmul", **GATHER_PARAMS)
def _gather_then_multiply(call: Call) -> Runner:
    if "forms" in call.params:
        return _gather_once_for_several(call)
    if overlapped := _multiply_as_rows_arrive([call]):
        return lambda inputs, outputs: overlapped([inputs], [outputs])
    framework, form = call.framework, call.params["form"]
    multiply = _multiply_gathered(call)
    # A quantised b has no gradient, so nothing else would read a lone rank's copy of a.
    if call.size == 1 and form.quantized_b and not form.return_gathered:
        return lambda inputs, outputs: multiply(
            inputs, [outputs[0], *_shard(call, form.split(inputs)[0])]
        )
    gathered = call.outputs[1:]
    shards = [spec.resized(0, spec.shape[0] // call.size) for spec in gathered]
    gather = call.step("all_gather", shards, gathered, format=form.format_a and form.format_a.name)

    def run_plain(inputs: Tensors, outputs: list[Tensor]) -> None:
        gather([framework.dense(inputs[0])], outputs[1:])
        multiply(inputs, outputs)

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        gather(_shard(call, form.split(inputs)[0]), outputs[1:])
        multiply(inputs, outputs)

    return run_plain if _is_plain(call) else run


def _gather_once_for_several(call: Call) -> Runner:
    """A backend's own fused op takes one weight, so it gets the first."""
    forms, calls = call.params["forms"], calls_by_weight(call)
    first = calls[0]
    step = call.op, first.inputs, first.outputs
    if not call.has_step(*step, **first.params) and (overlapped := _multiply_as_rows_arrive(calls)):
        return lambda inputs, outputs: overlapped(
            inputs_by_weight(forms, inputs), outputs_by_weight(forms, outputs)
        )
    params = {**first.params, "form": forms[0]._replace(return_gathered=True)}
    runners = [call.step(*step, **params), *map(_multiply_gathered, calls[1:])]

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        tensors = inputs_by_weight(forms, inputs), outputs_by_weight(forms, outputs)
        for runner, own_inputs, own_outputs in zip(runners, *tensors, strict=True):
            runner(own_inputs, own_outputs)

    return run


def _multiply_gathered(call: Call) -> Runner:
    """Fills the product from the other outputs."""
    framework, form, in_fp8 = call.framework, call.params["form"], _fp8_gemm(call)
    matmul, is_flat = _matmul(call), len(call.outputs[0].shape) == 2
    product_matrix, whole_matrix = call.outputs[0].matrix, call.outputs[1].matrix

    def run_plain(inputs: Tensors, outputs: list[Tensor]) -> None:
        out, a = outputs
        if not is_flat:
            a, out = framework.reshape(a, whole_matrix), framework.reshape(out, product_matrix)
        matmul(a, framework.transpose(inputs[1]) if form.trans_b else inputs[1], out, *inputs[2:])

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        _, b, bias = form.split(inputs)
        out = as_matrix(call, outputs[0])
        if in_fp8:
            in_fp8(
                *(as_matrix(call, part) for part in outputs[1:]), *_fp8_weight(call, in_fp8, b), out
            )
            if bias is not None:
                framework.add_to(out, bias)
        else:
            matmul(gathered_values(call, outputs[1:]), _right(call, b), out, bias)

    return run_plain if _is_plain(call) else run


def _multiply_as_rows_arrive(calls: Sequence[Call]) -> Callable[..., None] | None:
    """For calls with one `a`, if a backend can: a function of each call's inputs and outputs."""
    call = calls[0]
    whole = call.outputs[1].like(call.outputs[1].matrix)
    shard = whole.resized(0, whole.shape[0] // call.size)
    if not shard.numel or call.params["form"].quantized_a:
        return None
    if not call.has_step("gather_ahead", [shard], [whole]):
        return None
    columns = sum(one.outputs[0].shape[-1] for one in calls)
    # It calls its second input for each run of rows, once the stream has them.
    gather = call.step("gather_ahead", [shard], [whole], columns=columns)
    cast, matmul = call.framework.cast, call.framework.matmul
    compute_dtype = call.params["compute_dtype"]

    def run(inputs: Sequence[Tensors], outputs: Sequence[Tensors]) -> None:
        gathered, gemms = as_matrix(call, outputs[0][1]), []
        for one, own, (product, _) in zip(calls, inputs, outputs, strict=True):
            a, b, bias = one.params["form"].split(own)
            gemms.append((_right(one, b), as_matrix(one, product), bias))

        def multiply(rows: slice) -> None:
            left = cast(gathered[rows], compute_dtype)
            for right, product, bias in gemms:
                matmul(left, right, product[rows], bias)

        gather([as_matrix(call, *_shard(call, a)), multiply], [gathered])

    return run


@portable("matmul_reduce_scatter", **SCATTER_PARAMS)
def _multiply_then_scatter(call: Call) -> Runner:
    terms = call.params.get("terms")
    if terms and (joined := _scatter_as_one_product(call)):
        return joined
    framework, form, partial = call.framework, call.params["form"], call.params["partial"]
    (result,) = call.outputs
    share = result.like(dtype=partial.dtype)
    matrices = [[spec.like(spec.matrix)] for spec in (partial, share)]
    # This step calls its second input to fill each run of rows, and sends it while the next fills.
    overlaps = share.numel > 0 and call.has_step("scatter_behind", *matrices)
    if overlaps:
        inner = sum(a.matrix[not form.trans_a] for a in call.inputs[: terms or 1])
        scatter = call.step("scatter_behind", *matrices, inner=inner)
    else:
        scatter = call.step("reduce_scatter", [partial], [share])
    new_product, in_fp8 = framework.allocator(partial), _fp8_gemm(call)
    gemm = functools.partial(_add_products, call) if terms else in_fp8 or _matmul(call)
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
        right: Tensors
        if terms:
            lefts, rights = halves(inputs)
            left, right = [as_matrix(call, a) for a in lefts], [_right(call, [b]) for b in rights]
        elif in_fp8:
            left = [as_matrix(call, part) for part in fp8.FORMAT.by_block(framework, a)]
            right = _fp8_weight(call, in_fp8, b)
        else:
            left = [as_matrix(call, operand_values(call, form.format_a, a, form.trans_a))]
            right = [_right(call, b)]
        total = outputs[0] if share == result else framework.empty(share)
        if overlaps:
            scatter(
                [out, lambda rows: gemm(*[part[rows] for part in left], *right, out[rows])],
                [as_matrix(call, total)],
            )
        else:
            gemm(*left, *right, out)
            scatter([product], [total])
        if bias is not None:
            framework.add_to(total, bias)
        if share != result:
            framework.copy(outputs[0], framework.cast(total, result.dtype))

    return run_plain if _is_plain(call) and share == result and not (overlaps or terms) else run


def _scatter_as_one_product(call: Call) -> Runner | None:
    """For a backend's own fused op, or if joining the operands is faster than adding products."""
    params = dict(call.params)
    terms, trans_b = params.pop("terms"), params["form"].trans_b
    step = call.op, specs_as_one_product(call.inputs, trans_b), call.outputs
    # Joining reads and writes each element too, but at half the rate.
    joins_sooner = (
        2 * sum(spec.numel for spec in call.inputs) < (terms - 1) * params["partial"].numel
    )
    if not (call.has_step(*step, **params) or joins_sooner):
        return None
    scatter = call.step(*step, **params)
    return lambda inputs, outputs: scatter(as_one_product(call, inputs, trans_b), outputs)


def _add_products(call: Call, *operands: Tensor) -> None:
    """Takes each term's left factor, each one's right, and the matrix for their sum."""
    framework, out = call.framework, operands[-1]
    first, *others = zip(*halves(operands[:-1]), strict=True)
    framework.matmul(*first, out)
    for a, b in others:
        framework.add_product(a, b, out)


def _matmul(call: Call) -> Callable[..., None]:
    are_quantized = len(call.params["form"].formats) == 2
    if are_quantized and call.params["compute_dtype"] == FLOAT32:
        return call.framework.matmul_dequantized
    return call.framework.matmul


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


def _fp8_weight(call: Call, gemm: Callable[..., None], b: Tensors) -> Tensors:
    """With a scale for each tile where that can be, as the GEMM is then faster."""
    data, scales = b
    if getattr(gemm, "takes_tiles", False):
        tiles = tuple(map(fp8.FORMAT.blocks, data.shape))
        if tuple(scales.shape) == (1,):
            return data, call.framework.namespace.broadcast_to(scales, tiles)
        if tuple(scales.shape) == tiles:
            return b
    return fp8.FORMAT.by_block(call.framework, b)


def _shard(call: Call, a: Tensors) -> list[Tensor]:
    """This rank's `a` as it travels. Ranks may differ in the shape of their scales until then."""
    framework, form = call.framework, call.params["form"]
    if form.format_a:
        if call.inputs[1].shape[1:] != call.outputs[-1].shape[1:]:  # the given and gathered scales
            a = form.format_a.by_block(framework, a)
    elif form.trans_a:
        a = [framework.transpose(as_matrix(call, a[0]))]
    return [*map(framework.dense, a)]


def _right(call: Call, b: Tensors) -> Tensor:
    form = call.params["form"]
    return as_matrix(call, operand_values(call, form.format_b, b, form.trans_b))
