"""The cases of gradients, and how ops live in each framework's autograd."""

import functools
import gc

import numpy as np
import pytest

import unicomm as uc
from contract import as_tests
from unicomm._call.node import Node
from unicomm._conformance import cases
from unicomm._conformance.layers import LAYERS, as_tuple, check, matmul

globals().update(as_tests(cases.gradients))


pytestmark = pytest.mark.frameworks("torch", "paddle", "mixed")


every_case = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)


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


@pytest.mark.parametrize(
    "name", ["all_gather_matmul", "matmul_reduce_scatter", "all_reduce_rmsnorm", "helix_merge"]
)
@pytest.mark.parametrize("layout", ["transposed", "stepped"])
@pytest.mark.cpu_only
@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.sizes(2)
def test_recomputation_with_strided_operands(me, name, layout):
    case = LAYERS[name](me, "float32")
    recomputed = functools.partial(me.kit.recompute, case.distributed, reentrant=False)
    check(me, case._replace(distributed=recomputed), layout=layout)


@pytest.mark.cpu_only
@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.sizes(2)
def test_recomputation_on_a_rank_with_no_tokens(me):
    def block(x, gate_up, down):
        return uc.moe_mlp(x, ids, weights, gate_up, down, group=me.group)

    # Rank 1's one token chooses rank 1's expert, so all rows that rank 0 saves are empty.
    ids, weights = (me.tensor(np.ones((me.rank, 1), dtype)) for dtype in ("int64", "float32"))
    arrays = np.ones((me.rank, 1)), [[[50], [1]]], [[[2]]]
    x, gate_up, down = (me.tensor(np.float32(array), grad=True) for array in arrays)
    me.kit.recompute(block, x, gate_up, down, reentrant=False).sum().backward()
    me.assert_close(x.grad, np.full((me.rank, 1), 200))  # of 2 * 50 x * x
    me.assert_close(down.grad, [[[50 * me.rank]]])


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


@pytest.mark.frameworks("paddle")
@pytest.mark.sizes(2)
def test_a_second_derivative_raises(me):
    a, b = me.random([2, 3]), me.random([3, 4])
    inputs = [me.tensor(value, grad=True) for value in (a, b)]
    loss = uc.all_gather_matmul(*inputs, group=me.group).sum()
    slope, _ = me.kit.module.autograd.grad(loss, inputs, create_graph=True)
    me.assert_close(slope, np.tile(b.sum(1), (2, 1)) * me.size, scale=10)
    with pytest.raises((RuntimeError, OSError), match="no second derivatives"):
        (slope.square().sum() + inputs[1].sum()).backward()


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
def test_overwriting_a_transposed_weight_is_noticed(me):
    x, weight = me.mine(me.each([2, 3]), grad=True), me.mine(me.each([4, 3]))
    product = uc.all_gather_matmul(x, weight.T, group=me.group)
    weight.add_(me.kit.module.ones_like(weight))
    with pytest.raises((RuntimeError, OSError), match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.sizes(2)
def test_a_graph_that_is_never_run_is_freed(me):
    def nodes():
        gc.collect()
        return sum(type(found) is Node for found in gc.get_objects())

    before = nodes()
    for build in LAYERS.values():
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


@pytest.mark.cpu_only
@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.sizes(2)
def test_a_started_op_follows_an_empty_input(me):
    x = me.tensor(np.ones((3 * me.rank, 2), np.float32), grad=True)
    gathered = uc.start(uc.all_gather, x, sizes=[0, 3], group=me.group).wait()
    (gathered * (me.rank + 1)).sum().backward()
    me.assert_same(x.grad, np.full((3 * me.rank, 2), 1 + 2, np.float32))
