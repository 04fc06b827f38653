"""Gradients of gradients, which torch has, against dense models."""

import numpy as np
import pytest

import dense
import unicomm as uc
from unicomm._conformance import layers
from unicomm._conformance.cases.moe import PLACEMENTS
from unicomm._conformance.layers import LAYERS, as_tuple
from unicomm._conformance.moe_layer import Placed, routing_without_repeats
from unicomm._ops.collectives import _AllReduce
from unicomm.plugin import run

pytestmark = pytest.mark.frameworks("torch")


def curvature(me, loss, inputs, directions):
    """The gradient of the loss's slope along the directions."""
    grad = me.kit.module.autograd.grad
    slopes = grad(loss, inputs, create_graph=True)
    along = sum((slope * me.tensor(v)).sum() for slope, v in zip(slopes, directions, strict=True))
    return grad(along, inputs)


def check_curvature(me, layer, step=1e-5):
    """The dense side is a central difference of complex-step gradients."""
    directions = [[me.random(part.shape) for part in parts] for parts in layer.operands]

    def dense_gradients(shift):
        leaves = [
            [x + shift * dense.wide(v) + 0j for x, v in zip(*pair, strict=True)]
            for pair in zip(layer.operands, directions, strict=True)
        ]

        def loss_terms():
            outputs = (y for rank in range(me.size) for y in as_tuple(layer.model(rank, *leaves)))
            return np.concatenate([y**3 for y in outputs], None)

        return [layers._derivatives(loss_terms, parts[me.rank])[0] for parts in leaves]

    inputs = [me.mine(parts, me.layout, grad=True) for parts in layer.operands]
    loss = sum((y**3).sum() for y in as_tuple(layer.distributed(*inputs)))
    found = curvature(me, loss, inputs, [parts[me.rank] for parts in directions])
    differences = zip(dense_gradients(step), dense_gradients(-step), strict=True)
    expected = [(after - before) / (2 * step) for after, before in differences]
    scale = 10 * max(np.abs(array).max(initial=1) for array in expected)
    for tensor, array in zip(found, expected, strict=True):
        me.assert_close(tensor, array, scale=scale)


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
@pytest.mark.sizes(3)
def test_every_op(me, build):
    check_curvature(me, build(me, "float32"))


@pytest.mark.sizes(2)
def test_trans_a_on_3d_operands(me):
    for scatter in (False, True):
        check_curvature(me, layers.weight_gradient(me, scatter))


@pytest.mark.sizes(2)
def test_through_the_gathered_operand_that_the_caller_does_not_get(me):
    def product(a, b):
        return uc.all_gather_matmul(a, b, group=me.group)

    operands = [me.each([2, 3, 4]), me.each([4, 2])]
    check_curvature(me, layers.Layer(operands, product, lambda r, a, b: np.concatenate(a) @ b[r]))


@pytest.mark.sizes(2)
def test_beside_a_quantized_operand(me):
    a, b, v = me.random([2, 32]), me.random([3, 32]), me.random([2, 32])
    x = me.tensor(a, grad=True)
    y = uc.all_gather_matmul(x, me.quantized(b), trans_b=True, out_dtype="float32", group=me.group)
    weight = dense.wide(dense.through_mxfp8(b))
    (found,) = curvature(me, y.square().sum(), [x], [v])
    me.assert_close(found, 2 * me.size * v @ weight.T @ weight)


@pytest.mark.sizes(2)
def test_an_ignored_shard_of_attention_may_hold_nan(me):
    partial, stats, v = me.random([2, 2, 3]), np.ones((2, 2, 2), np.float32), me.random([2, 2, 3])
    if me.rank:
        partial[:], stats[..., 1] = np.nan, 0
    inputs = [me.tensor(array, grad=True) for array in (partial, stats)]
    loss = uc.helix_merge(*inputs, group=me.group).square().sum()
    found = curvature(me, loss, inputs, [v, np.ones_like(stats)])
    me.assert_close(found[0], 2 * v * (1 - me.rank), scale=10)
    me.assert_close(found[1], 0 * stats, scale=10)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.sizes(2)
def test_moe_options_where_the_first_gradient_is_zero(me, placement):
    """A token's result is `(a + b) * its gates`, at the loss's minimum. Unused rows hold NaN."""
    options, tokens = PLACEMENTS[placement], [5, 3]
    ids, weights = routing_without_repeats(me, tokens, 3, 4)
    placed = Placed(me, ids, weights, 4, **options)
    arrays = [*(me.random([5, 4])[: tokens[me.rank]] for _ in range(2)), weights[me.rank]]
    directions = [me.random([5, array.shape[1]])[: len(array)] for array in arrays]
    spoilt = me.tensor(placed.tokens([np.zeros((n, 1), np.float32) for n in tokens], np.nan))

    def parallel(a, b, gates):
        d = uc.moe_dispatch(a, me.mine(ids), gates, 4, **options, group=me.group)
        rows = d.x + uc.moe_redispatch(b, d.handle) + spoilt
        return uc.moe_combine(rows, d.handle, weights=d.topk_weights.sum(-1, True) + spoilt)

    def local(a, b, gates):
        return (a + b) * (gates * (me.mine(ids) >= 0)).sum(-1, True)

    def curvature_of(model):
        inputs = [me.tensor(array, grad=True) for array in arrays]
        y = model(*inputs)
        return curvature(me, (y - y.detach()).square().sum(), inputs, directions)

    for found, expected in zip(curvature_of(parallel), curvature_of(local), strict=True):
        assert expected.abs().max() > 0.1
        me.assert_close(found, me.numpy(expected), scale=100)


@pytest.mark.sizes(2)
def test_a_third_derivative(me):
    parts = me.each([3])
    x = me.mine(parts, grad=True)
    y = uc.all_reduce(x, group=me.group) ** 4
    for _ in range(3):
        (y,) = me.kit.module.autograd.grad(y.sum(), x, create_graph=True)
    me.assert_close(y, 24 * me.size**3 * dense.wide(sum(parts)))


@pytest.mark.sizes(2)
def test_an_op_that_does_not_offer_one_raises(me):
    op, x = _AllReduce(), me.mine(me.each([3]), grad=True)
    op.twice_differentiable = False
    loss = (run(op, me.group, (x, "sum", None)) ** 2 + x**3).sum()
    with pytest.raises(RuntimeError, match="all_reduce: there are no second derivatives"):
        curvature(me, loss, [x], [me.random([3])])
