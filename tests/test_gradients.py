"""Gradients against torch autograd on one process's float64 model of all the ranks."""

import functools
import gc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import dense
import unicomm as uc
from moe_layer import random_routing
from unicomm._ops.base import Node

pytestmark = pytest.mark.frameworks("torch", "paddle", "mixed")


class Case(NamedTuple):
    #: For each operand, every rank's array.
    operands: list
    #: From this rank's operands to its outputs.
    distributed: Callable
    #: From a rank's number and every rank's operands to that rank's outputs.
    model: Callable


def cat(tensors, dim=0):
    import torch

    return torch.cat(list(tensors), dim)


def all_reduce(me, dtype, op="sum"):
    return Case(
        [me.each([3, 5], dtype)],
        lambda x: uc.all_reduce(x, op=op, group=me.group),
        lambda r, x: sum(x) / (me.size if op == "avg" else 1),
    )


def all_gather(me, dtype):
    sizes = dense.uneven(me.size)
    return Case(
        [[me.random([2, length], dtype) for length in sizes]],
        lambda x: uc.all_gather(x, dim=-1, sizes=sizes, group=me.group),
        lambda r, x: cat(x, -1),
    )


def reduce_scatter(me, dtype, op="sum"):
    sizes = dense.uneven(me.size)
    return Case(
        [me.each([2, sum(sizes)], dtype)],
        lambda x: uc.reduce_scatter(x, dim=1, sizes=sizes, op=op, group=me.group),
        lambda r, x: sum(x).split(sizes, 1)[r] / (me.size if op == "avg" else 1),
    )


def broadcast(me, dtype):
    return Case(
        [me.each([2, 3], dtype)],
        lambda x: uc.broadcast(x, src=me.size - 1, group=me.group),
        lambda r, x: x[-1] + 0,
    )


def all_to_all(me, dtype):
    return Case(
        [me.each([2, 2 * me.size], dtype)],
        lambda x: uc.all_to_all(x, split_dim=1, group=me.group),
        lambda r, x: cat(part.split(2, 1)[r] for part in x),
    )


def all_to_all_of_several(me, dtype):
    sizes = me.rng.integers(0, 4, (me.size, me.size)).tolist()
    labels = me.tensor(np.arange(sum(sizes[me.rank])))
    return Case(
        [[me.random([sum(row), width], dtype) for row in sizes] for width in (2, 3)],
        lambda x, y: uc.all_to_all((x, labels, y), send_sizes=sizes[me.rank], group=me.group)[::2],
        lambda r, *xs: [cat(x[p].split(sizes[p])[r] for p in range(me.size)) for x in xs],
    )


def swap_batch_vocab(me, dtype):
    return Case(
        [me.each([2 * me.size, 3], dtype)],
        lambda x: uc.swap_batch_vocab(x, tokens_per_request=2, group=me.group),
        lambda r, x: cat(x, 1).split(2)[r],
    )


def shards(parts, rank):
    return cat((part[..., rank, None, :] for part in parts), -2)


def helix_all_to_all(me, dtype):
    return Case(
        [me.each([2, me.size, 5], dtype), me.each([2, me.size, 4])],
        lambda partial, stats: uc.helix_all_to_all(partial, stats, group=me.group),
        lambda r, partial, stats: (shards(partial, r), shards(stats, r)),
    )


def helix_merge(me, dtype):
    def model(r, partial, stats):
        largest, mass = shards(stats, r).unbind(-1)
        return ((largest + mass.log()).softmax(-1)[..., None] * shards(partial, r)).sum(-2)

    return Case(
        [me.each([3, me.size, 5], dtype), [abs(s) + 0.5 for s in me.each([3, me.size, 2])]],
        lambda partial, stats: uc.helix_merge(partial, stats, group=me.group),
        model,
    )


def all_reduce_rmsnorm(me, dtype):
    def model(r, x, residual, weight):
        h = sum(x) + residual[r]
        return h / (h.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight[r], h

    return Case(
        [me.each([2, 3, 9], dtype), me.each([2, 3, 9], dtype), me.each([9], dtype)],
        lambda *operands: uc.all_reduce_rmsnorm(*operands, eps=0.1, group=me.group),
        model,
    )


def matmul(me, dtype, scatter, transposed=False, rows=2):
    def model(r, a, b, bias):
        a, b = ([part.T if transposed else part for part in parts] for parts in (a, b))
        if scatter:
            return sum(a[p] @ b[p] for p in range(me.size)).tensor_split(me.size)[r] + bias[r]
        return cat(a) @ b[r] + bias[r], cat(a)

    op = functools.partial(uc.all_gather_matmul, return_gathered=True)
    op = uc.matmul_reduce_scatter if scatter else op
    options = {"trans_a": transposed, "trans_b": transposed, "group": me.group}
    shapes = ([5, rows * me.size], [4, 5]) if transposed else ([rows * me.size, 3, 5], [5, 4])
    return Case(
        [me.each(shape, dtype) for shape in (*shapes, [4])],
        lambda a, b, bias: op(a, b, bias=bias, **options),
        model,
    )


def moe(me, dtype, layout, max_tokens=None, routing=None):
    """Each rank's experts share a matrix, and expert e scales its product by e + 1."""
    ids, weights = routing or random_routing(me, [5, 0, 7, 2][: me.size], 3, 2 * me.size)
    cast = me.kit.cast
    wide = "float64" if dtype == "float64" else "float32"

    def distributed(x, weights, matrix):
        d = uc.moe_dispatch(
            x, me.mine(ids), weights, 2 * me.size, layout, None, max_tokens, group=me.group
        )
        local = me.numpy(d.topk_ids)
        factors = me.tensor(np.where(local < 0, 0, local + 2 * me.rank + 1).astype(wide))
        if layout == "rank":
            factors = (factors * cast(d.topk_weights, wide)).sum(1)[:, None]
        y = cast(cast(d.x, wide) @ cast(matrix, wide) * factors, dtype)
        return uc.moe_combine(y, d.handle, weights=d.topk_weights if layout == "expert" else None)

    def model(r, x, weights, matrix):
        gates = [
            (weights[r] * x[r].new_tensor(ids[r] == e)).sum(1, True) for e in range(2 * me.size)
        ]
        return sum(gate * (e + 1) * (x[r] @ matrix[e // 2]) for e, gate in enumerate(gates))

    x = [me.random([len(table), 6], dtype) for table in ids]
    return Case([x, weights, me.each([6, 4], dtype)], distributed, model)


CASES = {
    "all_reduce": all_reduce,
    "all_reduce avg": functools.partial(all_reduce, op="avg"),
    "all_gather": all_gather,
    "reduce_scatter": reduce_scatter,
    "reduce_scatter avg": functools.partial(reduce_scatter, op="avg"),
    "broadcast": broadcast,
    "all_to_all": all_to_all,
    "all_to_all of several": all_to_all_of_several,
    "swap_batch_vocab": swap_batch_vocab,
    "helix_all_to_all": helix_all_to_all,
    "helix_merge": helix_merge,
    "all_reduce_rmsnorm": all_reduce_rmsnorm,
    "all_gather_matmul": functools.partial(matmul, scatter=False),
    "all_gather_matmul transposed": functools.partial(matmul, scatter=False, transposed=True),
    "matmul_reduce_scatter": functools.partial(matmul, scatter=True),
    "matmul_reduce_scatter transposed": functools.partial(matmul, scatter=True, transposed=True),
    "moe expert": functools.partial(moe, layout="expert"),
    "moe rank": functools.partial(moe, layout="rank"),
    "moe expert fixed": functools.partial(moe, layout="expert", max_tokens=7),
    "moe rank fixed": functools.partial(moe, layout="rank", max_tokens=8),
}
every_case = pytest.mark.parametrize("build", CASES.values(), ids=CASES)


def as_tuple(outputs):
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def check(me, case, precision="float32", *, plain_sum=False, frozen=(), ignored=(), layout="dense"):
    """`frozen` operands need no gradient. `ignored` (rank, output) pairs stay out of the loss."""
    import torch

    leaves = [[torch.tensor(dense.wide(a), requires_grad=True) for a in o] for o in case.operands]
    expected = [as_tuple(case.model(rank, *leaves)) for rank in range(me.size)]
    factors = [[me.random(y.shape) for y in outputs] for outputs in expected]
    sum(
        (y if plain_sum else y * torch.tensor(factors[rank][index])).sum()
        for rank, outputs in enumerate(expected)
        for index, y in enumerate(outputs)
        if (rank, index) not in ignored
    ).backward()

    inputs = [
        me.mine(parts, layout, index not in frozen) for index, parts in enumerate(case.operands)
    ]
    terms = []
    for index, y in enumerate(as_tuple(case.distributed(*inputs))):
        values = expected[me.rank][index].detach()
        me.assert_close(y, values.numpy(), me.numpy(y).dtype.name, precision=precision)
        if (me.rank, index) not in ignored:
            y = me.kit.cast(y, "float32")
            terms.append((y if plain_sum else y * me.tensor(factors[me.rank][index])).sum())
    sum(terms).backward()

    for index, (x, parts) in enumerate(zip(inputs, leaves, strict=True)):
        if index in frozen:
            assert x.grad is None
            continue
        grads = [np.zeros(part.shape) if part.grad is None else part.grad.numpy() for part in parts]
        # A gradient that cancels to 0 still carries the rounding of its terms, which are near 1.
        scale = max(np.abs(grad).max(initial=1) for grad in grads)
        dtype = case.operands[index][0].dtype.name
        assert x.grad is not None, f"operand {index} has no gradient"
        me.assert_close(x.grad, grads[me.rank], dtype, precision=precision, scale=scale)


@every_case
def test_gradients(me, build):
    check(me, build(me, "float32"))


@every_case
@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", *(pytest.param(d, marks=pytest.mark.cpu_only) for d in ("float16", "float64"))],
)
@pytest.mark.sizes(2)
def test_other_dtypes(me, build, dtype):
    check(me, build(me, dtype), "float32" if dtype == "float64" else dtype)


@every_case
@pytest.mark.sizes(3)
def test_strided_inputs_and_stride_0_gradients(me, build):
    check(me, build(me, "float32"), plain_sum=True, layout="transposed")


@every_case
@pytest.mark.parametrize("reentrant", [pytest.param(True, marks=pytest.mark.cpu_only), False])
@pytest.mark.sizes(2)
def test_recomputation(me, build, reentrant):
    case = build(me, "float32")

    def block(*inputs):
        # Each rank's backward pass then needs the op's outputs, and so reruns the op.
        ones = me.tensor(np.float32(1), grad=True)
        outputs = tuple(y * ones for y in as_tuple(case.distributed(*inputs)))
        return outputs if len(outputs) > 1 else outputs[0]

    wrapped = functools.partial(me.kit.recompute, block, reentrant=reentrant)
    check(me, case._replace(distributed=wrapped))


@every_case
@pytest.mark.cpu_only
@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_every_op_under_autocast(me, build):
    import torch

    with torch.autocast(me.device, torch.bfloat16):
        check(me, build(me, "float32"), "bfloat16")


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_matmuls_follow_autocast(me, scatter):
    import torch

    case = matmul(me, "float32", scatter)

    def autocast(*inputs):
        with torch.autocast(me.device, torch.bfloat16):
            outputs = as_tuple(case.distributed(*inputs))
        assert outputs[0].dtype == torch.bfloat16
        return outputs

    check(me, case._replace(distributed=autocast), "bfloat16")
    recomputed = functools.partial(me.kit.recompute, autocast, reentrant=False)
    check(me, case._replace(distributed=recomputed), "bfloat16")


@pytest.mark.parametrize(
    "name", ["all_gather_matmul", "matmul_reduce_scatter", "all_reduce_rmsnorm", "moe expert"]
)
@pytest.mark.sizes(2)
def test_frozen_operands(me, name):
    for frozen in ([0], [1, 2], [0, 1]):
        check(me, CASES[name](me, "float32"), frozen=frozen)


@pytest.mark.parametrize(
    "name", ["all_gather_matmul", "all_reduce_rmsnorm", "helix_all_to_all", "all_to_all of several"]
)
@pytest.mark.sizes(2)
def test_ranks_may_use_different_outputs(me, name):
    check(me, CASES[name](me, "float32"), ignored=[(0, 0), (1, 1)])


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.sizes(2)
def test_matmuls_of_no_tokens(me, scatter):
    check(me, matmul(me, "float32", scatter, rows=0))
    check(me, matmul(me, "float32", scatter, transposed=True, rows=0))


@pytest.mark.parametrize("op", [uc.all_reduce, uc.reduce_scatter])
@pytest.mark.sizes(2)
def test_quantising_passes_gradients_straight_through(me, op):
    x = me.mine(me.each([2, 40]), grad=True)
    y = op(x, quant="mxfp8", group=me.group)
    factors = me.each(y.shape)
    (y * me.mine(factors)).sum().backward()
    me.assert_close(x.grad, sum(factors) if op is uc.all_reduce else np.concatenate(factors))


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("quantized", [0, 1])
@pytest.mark.sizes(2)
def test_the_plain_operand_beside_an_mxfp8_one(me, scatter, quantized):
    operands = [me.each([4, 40]), me.each([3, 40])]
    q = uc.MXFP8(*map(me.tensor, dense.quantize(operands[quantized][me.rank])))
    operands[quantized] = [*map(dense.through_mxfp8, operands[quantized])]

    def distributed(a, b):
        op = uc.matmul_reduce_scatter if scatter else uc.all_gather_matmul
        a, b = (a, q) if quantized else (q, b)
        return op(a, b, trans_b=True, out_dtype="float32", group=me.group)

    def model(r, a, b):
        return (a[0] @ b[0].T + a[1] @ b[1].T).split(2)[r] if scatter else cat(a) @ b[r].T

    check(me, Case(operands, distributed, model), frozen=[quantized])


@pytest.mark.sizes(2)
def test_an_empty_kv_shard_gets_zero_gradients(me):
    partial = me.tensor(np.full((2, 3), [5, np.nan][me.rank], np.float32), grad=True)
    stats = me.tensor(np.float32([[(0, 1), (-np.inf, 0)][me.rank]] * 2), grad=True)
    uc.helix_merge(partial, stats, group=me.group).sum().backward()
    me.assert_close(partial.grad, np.full((2, 3), 1 - me.rank))
    me.assert_close(stats.grad, np.zeros((2, 2)))


@pytest.mark.parametrize("layout", ["expert", "rank"])
@pytest.mark.sizes(2)
def test_a_repeated_expert_has_a_gradient_for_both_slots(me, layout):
    routing = [np.array([[2, 2]])] * 2, [np.float32([[0.25, 0.75]])] * 2
    check(me, moe(me, "float32", layout, routing=routing))


def idle_rank(me, layout):
    """All tokens go to expert 0, and rank 1 has none."""
    routing = [np.zeros((n, 1), np.int64) for n in (4, 0)], [me.random([n, 1]) for n in (4, 0)]
    return moe(me, "float32", layout, routing=routing)


@pytest.mark.parametrize("layout", ["expert", "rank"])
@pytest.mark.parametrize("rounds", [3, pytest.param(100, marks=pytest.mark.cpu_only)])
@pytest.mark.sizes(2)
def test_idle_rank(me, layout, rounds):
    for _ in range(rounds):
        check(me, idle_rank(me, layout))


@pytest.mark.fails_group
@pytest.mark.sizes(2)
def test_a_skipped_backward_is_an_error_on_every_rank(me):
    tokens = 4 - 4 * me.rank
    x, weights = (me.tensor(np.ones((tokens, n), np.float32), grad=True) for n in (3, 1))
    ids = me.tensor(np.zeros((tokens, 1), np.int64))

    def train():
        for _ in range(2):
            d = uc.moe_dispatch(x, ids, weights, 2, group=me.group)
            y = uc.moe_combine(d.x.detach() if me.rank else d.x * 2, d.handle)
            if me.kit.needs_grad(y):
                y.sum().backward()
        me.group.check()

    both_calls = r"(?s)moe_combine\.backward.*moe_dispatch"
    # Paddle's engine turns whatever a backward pass raises into an OSError with the same text.
    wrapped = (OSError,) if me.framework == "paddle" else ()
    with pytest.raises((uc.MismatchError, *wrapped), match=both_calls):
        train()
    with pytest.raises(uc.MismatchError, match=both_calls):
        me.group.check()


def assert_backward_mismatch(me, action, pattern):
    def attempt():
        action()
        me.group.check()
        me.group.barrier()  # a device may finish its part before the other rank has called

    wrapped = (OSError,) if me.framework == "paddle" else ()
    with pytest.raises((uc.MismatchError, *wrapped), match=pattern):
        attempt()


@pytest.mark.fails_group
@pytest.mark.sizes(2)
def test_a_gradient_does_not_pair_with_a_forward_call_that_looks_alike(me):
    x = me.mine(me.each([4]), grad=me.rank == 0)

    def train():
        for _ in range(1 + me.rank):
            y = uc.all_reduce(x, group=me.group)
            if me.kit.needs_grad(y):
                y.sum().backward()

    assert_backward_mismatch(me, train, r"rank 0: all_reduce.*in the backward pass of call \d+")


@pytest.mark.fails_group
@pytest.mark.sizes(2)
def test_gradients_of_one_shape_are_not_swapped(me):
    results = [uc.all_reduce(me.mine(me.each([4]), grad=True), group=me.group) for _ in range(2)]
    both_calls = r"(?s)backward pass of call \d+.*backward pass of call \d+"
    assert_backward_mismatch(me, results[me.rank].sum().backward, both_calls)


@pytest.mark.sizes(2)
def test_what_has_no_gradient(me):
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


@pytest.mark.sizes(2)
def test_overwriting_a_saved_tensor_is_noticed(me):
    weight, x = me.mine(me.each([3]), grad=True), me.mine(me.each([3]))
    loss = (weight * x).sum()
    uc.all_reduce(x, out=x, group=me.group)
    with pytest.raises(RuntimeError, match=r"(?i)inplace"):
        loss.backward()


@pytest.mark.parametrize("changed", ["input", "result"])
@pytest.mark.sizes(2)
def test_overwriting_what_an_op_has_saved_is_noticed(me, changed):
    x, weight = me.mine(me.each([2, 3]), grad=True), me.mine(me.each([3]), grad=True) * 2
    normed, h = uc.all_reduce_rmsnorm(x, x, weight, group=me.group)
    target = weight if changed == "input" else h
    target.add_(me.kit.module.ones_like(target))
    with pytest.raises((RuntimeError, OSError), match="modified by an inplace operation"):
        normed.sum().backward()


@pytest.mark.sizes(2)
def test_a_graph_that_is_never_run_is_freed(me):
    def nodes():
        gc.collect()
        return sum(type(found) is Node for found in gc.get_objects())

    before = nodes()
    for build in CASES.values():
        case = build(me, "float32")
        case.distributed(*(me.mine(parts, grad=True) for parts in case.operands))
    x = me.mine(me.each([2, 2]), grad=True)
    uc.all_reduce(x, op="max", group=me.group)
    uc.all_gather_matmul(x, x, group=me.group)
    assert nodes() == before


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_a_zero_gradient_that_has_no_memory(me):
    x = me.mine(me.each([4]), grad=True)
    uc.all_reduce(x, group=me.group).sgn().sum().backward()
    me.assert_same(x.grad, np.zeros(4, np.float32))


@pytest.mark.parametrize(("dtype", "value"), [("complex64", 1 + 2j), ("float8_e4m3fn", 1.5)])
@pytest.mark.cpu_only
@pytest.mark.sizes(2)
def test_gradients_of_dtypes_that_cannot_be_reduced(me, dtype, value):
    for op, rows, factor in ((uc.all_gather, 4, 2), (uc.broadcast, 2, 2 * (me.rank == 0))):
        x = me.tensor(np.ones((2, 3), dtype), grad=True)
        op(x, group=me.group).backward(me.tensor(np.full((rows, 3), value, dtype)))
        me.assert_same(x.grad, np.full((2, 3), factor * value, dtype))
    x, ids = me.tensor(np.ones((1, 3), dtype), grad=True), me.tensor(np.array([[0, 1]]))
    d = uc.moe_dispatch(x, ids, me.tensor(np.ones((1, 2), np.float32)), 2, group=me.group)
    d.x.backward(me.tensor(np.full((2, 3), value, dtype)))
    me.assert_same(x.grad, np.full((1, 3), 2 * value, dtype))


@every_case
@pytest.mark.cpu_only
@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_a_checkpoint_may_end_with_the_op(me, build):
    # torch stops recomputing by raising from within the last op that saves a tensor.
    case = build(me, "float32")
    recomputed = functools.partial(me.kit.recompute, case.distributed, reentrant=False)
    check(me, case._replace(distributed=recomputed))


@pytest.mark.sizes(2)
def test_scalars(me):
    check(me, Case([me.each([])], lambda x: uc.all_reduce(x, group=me.group), lambda r, x: sum(x)))
    check(me, Case([me.each([])], lambda x: uc.broadcast(x, group=me.group), lambda r, x: x[0]))


@pytest.mark.sizes(2)
def test_the_gates_of_a_quantised_dispatch_still_learn(me):
    x, weights = (me.mine(me.each([2, width]), grad=True) for width in (32, 1))
    d = uc.moe_dispatch(x, me.tensor([[0], [1]]), weights, 2, quant="mxfp8", group=me.group)
    y = uc.mxfp8_dequantize(d.x)
    uc.moe_combine(y, d.handle, weights=d.topk_weights).sum().backward()
    me.assert_close(weights.grad, dense.through_mxfp8(me.numpy(x)).sum(1, keepdims=True))


@pytest.mark.parametrize("layout", ["expert", "rank"])
@pytest.mark.sizes(2)
def test_nan_in_unused_rows_reaches_no_gradient(me, layout):
    x, weights = (me.tensor(np.full((1, 1), value, np.float32), grad=True) for value in (2, 3))
    d = uc.moe_dispatch(x, me.tensor([[0]]), weights, 2, layout, max_tokens=3, group=me.group)
    noise = me.tensor(np.float32(np.where(me.numpy(d.topk_ids) < 0, np.nan, 1)))
    uc.moe_combine(d.x * noise, d.handle, weights=d.topk_weights).sum().backward()
    me.assert_close(x.grad, [[3]])
    me.assert_close(weights.grad, [[2]])


@pytest.mark.sizes(2)
def test_a_view_stays_a_view_of_its_base(me):
    for op in (uc.all_gather_matmul, uc.matmul_reduce_scatter):
        base = me.tensor(np.ones((2, 4), np.float32))
        view, weight = base[:, ::2], me.tensor(np.ones((2, 2), np.float32), grad=True)
        op(view, weight, bias=view[0], group=me.group).sum().backward()
        uc.all_reduce(view, group=me.group)
        base[:] = 5
        me.assert_same(view, np.full((2, 2), 5, np.float32))


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_inference_mode(me):
    import torch

    parts, weight = me.each([2, 2]), torch.nn.Parameter(me.tensor(np.eye(2, dtype=np.float32)))
    with torch.inference_mode():
        x = me.mine(parts)
        me.assert_close(uc.all_gather_matmul(x, weight, group=me.group), np.concatenate(parts))
        me.assert_close(uc.all_reduce(x.T, out=x.T, group=me.group), sum(parts).T)
    me.assert_close(uc.all_reduce(x, out=x, group=me.group), 2 * sum(parts))
