"""The gradient of every op."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import unicomm as uc

from ..._contracts.spec import Tensor
from .. import dense
from ..case import WITH_AUTOGRAD, case
from ..dense import Parts
from ..layers import LAYERS, Layer, check, matmul, moe, several_weights, weight_gradient
from ..moe_layer import Placed, routing_without_repeats
from ..rank import Rank
from .moe import PLACEMENTS

differentiable = functools.partial(case, frameworks=WITH_AUTOGRAD)


@differentiable(name=LAYERS)
def every_op(me: Rank, name: str) -> None:
    check(me, LAYERS[name](me, "float32"))


@differentiable(name=LAYERS, dtype=["float16", "float64"], cpu_only=True, sizes=[2])
@differentiable(name=LAYERS, dtype=["bfloat16"], sizes=[2])
def other_dtypes(me: Rank, name: str, dtype: str) -> None:
    check(me, LAYERS[name](me, dtype), "float32" if dtype == "float64" else dtype)


@differentiable(name=LAYERS, sizes=[3], any_size=True)
def strided_inputs_and_stride_0_gradients(me: Rank, name: str) -> None:
    check(me, LAYERS[name](me, "float32"), plain_sum=True, layout="transposed")


@differentiable(
    name=["all_gather_matmul", "matmul_reduce_scatter", "all_reduce_rmsnorm", "moe expert"],
    sizes=[2],
)
def frozen_operands(me: Rank, name: str) -> None:
    for frozen in ([0], [1, 2], [0, 1]):
        check(me, LAYERS[name](me, "float32"), frozen=frozen)


@differentiable(
    name=["all_gather_matmul", "all_reduce_rmsnorm", "helix_all_to_all", "all_to_all of several"],
    sizes=[2],
)
def ranks_may_use_different_outputs(me: Rank, name: str) -> None:
    check(me, LAYERS[name](me, "float32"), ignored=[(0, 0), (1, 1)])


@differentiable(scatter=[False, True], sizes=[2])
def matmuls_of_no_tokens(me: Rank, scatter: bool) -> None:
    check(me, matmul(me, "float32", scatter, rows=0))
    check(me, matmul(me, "float32", scatter, transposed=True, rows=0))


@differentiable(sizes=[2])
def the_forms_of_several_weights(me: Rank) -> None:
    check(me, several_weights(me, "float32", transposed=True, gathered=True))
    check(me, several_weights(me, "float32", rows=0))
    check(me, several_weights(me, "float32"), frozen=[0, 2], ignored=[(0, 0)])
    check(me, several_weights(me, "float32"), frozen=[1, 4], ignored=[(0, 0), (1, 2)])


@differentiable(scatter=[False, True], sizes=[2])
def trans_a_on_3d_operands(me: Rank, scatter: bool) -> None:
    check(me, weight_gradient(me, scatter))
    check(me, weight_gradient(me, scatter), frozen=[0])
    check(me, weight_gradient(me, scatter, "fp8"), frozen=[0])


@differentiable(op=[uc.all_reduce, uc.reduce_scatter], sizes=[2])
def quantising_passes_gradients_straight_through(me: Rank, op: Any) -> None:
    for quant in ("mxfp8", "mxfp8_ceil", "fp8", "fp8_pow2"):
        x = me.mine(me.each([2, 40]), grad=True)
        y = op(x, quant=quant, group=me.group)
        factors = me.each(y.shape)
        (y * me.mine(factors)).sum().backward()
        me.assert_close(x.grad, sum(factors) if op is uc.all_reduce else np.concatenate(factors))


@differentiable(scatter=[False, True], quantized=[0, 1], sizes=[2])
def the_plain_operand_beside_an_mxfp8_one(me: Rank, scatter: bool, quantized: int) -> None:
    _check_the_plain_operand(me, scatter, quantized, "mxfp8")


@differentiable(scatter=[False, True], sizes=[2])
def the_plain_operand_beside_an_fp8_one(me: Rank, scatter: bool) -> None:
    for quantized in (0, 1):
        _check_the_plain_operand(me, scatter, quantized, "fp8")


def _check_the_plain_operand(me: Rank, scatter: bool, quantized: int, quant: str) -> None:
    operands = [me.each([4, 40]), me.each([3, 40])]
    q = me.quantized(operands[quantized][me.rank], quant)
    operands[quantized] = [dense.through(quant, part) for part in operands[quantized]]

    def distributed(a: Tensor, b: Tensor) -> Tensor:
        op = uc.matmul_reduce_scatter if scatter else uc.all_gather_matmul
        a, b = (a, q) if quantized else (q, b)
        return op(a, b, trans_b=True, out_dtype="float32", group=me.group)

    def model(r: int, a: Parts, b: Parts) -> Any:
        return (
            dense.cut(a[0] @ b[0].T + a[1] @ b[1].T, 2)[r]
            if scatter
            else np.concatenate(a) @ b[r].T
        )

    check(me, Layer(operands, distributed, model), frozen=[quantized])


@differentiable(sizes=[2])
def an_empty_kv_shard_gets_zero_gradients(me: Rank) -> None:
    partial = me.tensor(np.full((2, 3), [5, np.nan][me.rank], np.float32), grad=True)
    stats = me.tensor(np.array([[(0, 1), (-np.inf, 0)][me.rank]] * 2, np.float32), grad=True)
    uc.helix_merge(partial, stats, group=me.group).sum().backward()
    me.assert_close(partial.grad, np.full((2, 3), 1 - me.rank))
    me.assert_close(stats.grad, np.zeros((2, 2)))


@differentiable(layout=["expert", "rank"], sizes=[2])
def a_repeated_expert_has_a_gradient_for_both_slots(me: Rank, layout: str) -> None:
    routing = [np.array([[2, 2]])] * 2, [np.array([[0.25, 0.75]], np.float32)] * 2
    check(me, moe(me, "float32", layout, routing=routing))


@differentiable(layout=["expert", "rank"], rounds=[100], cpu_only=True, sizes=[2])
@differentiable(layout=["expert", "rank"], rounds=[3], sizes=[2])
def idle_rank(me: Rank, layout: str, rounds: int) -> None:
    """All tokens go to expert 0, and rank 1 has none."""
    ids = [np.zeros((n, 1), np.int64) for n in (4, 0)]
    for _ in range(rounds):
        weights = [me.random(table.shape) for table in ids]
        check(me, moe(me, "float32", layout, routing=(ids, weights)))


@differentiable(sizes=[2])
def what_has_no_gradient(me: Rank) -> None:
    x = me.mine(me.each([2, 32]), grad=True)
    for op in ("max", "min", "prod"):
        assert not me.kit.needs_grad(uc.all_reduce(x, op=op, group=me.group))
        assert not me.kit.needs_grad(uc.reduce_scatter(x, op=op, group=me.group))
    assert not me.kit.needs_grad(uc.all_reduce(x, out=me.mine(me.each([2, 32])), group=me.group))
    with me.kit.module.no_grad():
        assert not me.kit.needs_grad(uc.all_reduce(x, group=me.group))
    ids, weights = me.tensor([[0], [1]]), me.tensor(np.ones((2, 1), np.float32), grad=True)
    d = uc.moe_dispatch(x, ids, weights, 2, quant="mxfp8", group=me.group)
    assert not any(map(me.kit.needs_grad, (*d.x, d.topk_ids, d.tokens_per_expert)))


@differentiable([("complex64", 1 + 2j), ("float8_e4m3fn", 1.5)], cpu_only=True, sizes=[2])
def gradients_of_dtypes_that_cannot_be_reduced(me: Rank, dtype: str, value: complex) -> None:
    for op, rows, factor in ((uc.all_gather, 4, 2), (uc.broadcast, 2, 2 * (me.rank == 0))):
        x = me.tensor(np.ones((2, 3), dtype), grad=True)
        op(x, group=me.group).backward(me.tensor(np.full((rows, 3), value, dtype)))
        me.assert_same(x.grad, np.full((2, 3), factor * value, dtype))
    x, ids = me.tensor(np.ones((1, 3), dtype), grad=True), me.tensor(np.array([[0, 1]]))
    d = uc.moe_dispatch(x, ids, me.tensor(np.ones((1, 2), np.float32)), 2, group=me.group)
    d.x.backward(me.tensor(np.full((2, 3), value, dtype)))
    me.assert_same(x.grad, np.full((1, 3), 2 * value, dtype))


@differentiable(sizes=[2])
def scalars(me: Rank) -> None:
    check(me, Layer([me.each([])], lambda x: uc.all_reduce(x, group=me.group), lambda r, x: sum(x)))
    check(me, Layer([me.each([])], lambda x: uc.broadcast(x, group=me.group), lambda r, x: x[0]))


@differentiable(sizes=[2])
def the_gates_of_a_quantised_dispatch_still_learn(me: Rank) -> None:
    x, weights = (me.mine(me.each([2, width]), grad=True) for width in (32, 1))
    d = uc.moe_dispatch(x, me.tensor([[0], [1]]), weights, 2, quant="mxfp8", group=me.group)
    y = uc.mxfp8_dequantize(d.x)
    uc.moe_combine(y, d.handle, weights=d.topk_weights).sum().backward()
    me.assert_close(weights.grad, dense.through_mxfp8(me.numpy(x)).sum(1, keepdims=True))


@differentiable(layout=["expert", "rank"], sizes=[2])
def nan_in_unused_rows_reaches_no_gradient(me: Rank, layout: str) -> None:
    x, weights = (me.tensor(np.full((1, 1), value, np.float32), grad=True) for value in (2, 3))
    d = uc.moe_dispatch(x, me.tensor([[0]]), weights, 2, layout, max_tokens=3, group=me.group)
    noise = me.tensor(np.float32(np.where(me.numpy(d.topk_ids) < 0, np.nan, 1)))
    uc.moe_combine(d.x * noise, d.handle, weights=d.topk_weights).sum().backward()
    me.assert_close(x.grad, [[3]])
    me.assert_close(weights.grad, [[2]])


@differentiable(placement=tuple(PLACEMENTS), sizes=[3], any_size=True)
def moe_options(me: Rank, placement: str) -> None:
    """Each token's result is `bias + (a + b[0] + c) * its gates`. Unused rows hold NaN."""
    options, tokens, experts = PLACEMENTS[placement], me.by_rank([5, 1, 3]), 2 * me.size
    ids, weights = routing_without_repeats(me, tokens, 3, experts)
    placed, count = Placed(me, ids, weights, experts, **options), tokens[me.rank]
    a, c, bias, grad = (me.random([5, 4])[:count] for _ in range(4))
    b = me.random([5, 2, 4])[:count]
    leaves = [me.tensor(array, grad=True) for array in (a, b, c, weights[me.rank], bias)]
    x = leaves[0], me.mine(ids), leaves[1]
    d = uc.moe_dispatch(x, me.mine(ids), leaves[3], experts, **options, group=me.group)
    spoilt = me.tensor(placed.tokens([np.zeros((n, 1), np.float32) for n in tokens], np.nan))
    y = d.x[0] + d.x[2][..., 0, :] + uc.moe_redispatch(leaves[2], d.handle) + spoilt
    row_weights = d.topk_weights.sum(-1, keepdim=True) + spoilt
    result = uc.moe_combine(y, d.handle, weights=row_weights, bias=leaves[4])
    (result * me.tensor(grad)).sum().backward()

    used, token = ids[me.rank] >= 0, dense.wide(a) + b[:, 0] + c
    gates = dense.wide(weights[me.rank] * used).sum(1, keepdims=True)
    me.assert_close(result, token * gates + bias, scale=32)
    of_token, of_gate = grad * gates, (grad * token).sum(1, keepdims=True)
    expected = of_token, np.stack([of_token, 0 * of_token], 1), of_token, of_gate * used, grad
    for leaf, values in zip(leaves, expected, strict=True):
        me.assert_close(leaf.grad, values, scale=32)
