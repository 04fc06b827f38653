"""`moe_mlp` and `moe_borrow` under compilers, checkpoints and autocast, and from a plugin.

The conformance cases compare the plain calls with dense computations.
"""

import gc
from functools import partial

import numpy as np
import pytest

import unicomm as uc
from unicomm._call.tickets import TICKETED
from unicomm._conformance.moe_mlp import mlp, skewed_routing
from unicomm._registry.plugins import registry
from unicomm.plugin import Implementation

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.sizes(2)]


def arrays_of(me, tokens=5):
    ids, weights = skewed_routing(me, [tokens] * me.size, 2, 4)
    x, *others = mlp(me, "float32", (ids, weights)).operands
    return [x, ids, *others]


def step(me, function, arrays):
    inputs = [me.mine(parts, grad=parts[0].dtype.kind == "f") for parts in arrays]
    y = function(*inputs)
    y.backward(me.kit.cast(inputs[0], me.numpy(y).dtype.name).detach())
    return [y, *(tensor.grad for tensor in inputs if me.kit.needs_grad(tensor))]


def assert_same_steps(me, found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        me.assert_same(ours, me.numpy(theirs))


def assert_compiles(me, model, *all_arrays, **options):
    me.kit.module.compiler.reset()
    fast = me.kit.module.compile(model, backend="aot_eager", **options)
    for arrays in all_arrays:
        assert_same_steps(me, step(me, fast, arrays), step(me, model, arrays))


@pytest.mark.parametrize("spares", [0, 2])
def test_the_layer_compiles(me, spares):
    def model(*inputs):
        return 2 * uc.moe_mlp(*inputs, max_tokens=6, spare_experts=spares, group=me.group)

    assert_compiles(me, model, arrays_of(me), arrays_of(me, 3), fullgraph=True)
    gc.collect()
    assert not TICKETED


def test_borrowing_compiles(me):
    def model(x, ids, weights, gate_up, down):
        options = {"max_tokens": 6, "spare_experts": 1, "presum": True, "group": me.group}
        d = uc.moe_dispatch(x, ids, weights, 4, **options)
        gate_up, down = uc.moe_borrow((gate_up, down), d.handle)
        rows = d.x * gate_up[:, 0] + down[:, :, 0]
        return uc.moe_combine(rows, d.handle, weights=d.topk_weights)

    assert_compiles(me, model, arrays_of(me), fullgraph=True)


def test_without_max_tokens_the_graph_breaks(me):
    assert_compiles(me, lambda *inputs: 2 * uc.moe_mlp(*inputs, group=me.group), arrays_of(me))


def test_a_selective_checkpoint_may_save_the_layer(me):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    arrays, layer = arrays_of(me), partial(uc.moe_mlp, spare_experts=1, group=me.group)
    contexts = partial(
        create_selective_checkpoint_contexts, lambda _, op, *a, **k: "moe" in str(op)
    )
    saving = partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)
    assert_same_steps(me, step(me, saving, arrays), step(me, layer, arrays))


@pytest.mark.frameworks("torch", "paddle")
def test_recomputed_and_started_layers(me):
    arrays, options = arrays_of(me), {"spare_experts": 1, "group": me.group}
    layer = partial(uc.moe_mlp, **options)
    expected = step(me, layer, arrays)
    for variant in (
        lambda *inputs: me.kit.recompute(lambda *t: layer(*t), *inputs, reentrant=True),
        lambda *inputs: me.kit.recompute(lambda *t: layer(*t), *inputs, reentrant=False),
        lambda *inputs: uc.start(uc.moe_mlp, *inputs, **options).wait(),
    ):
        assert_same_steps(me, step(me, variant, arrays), expected)


def test_autocast_narrows_all_but_the_routing_weights(me):
    torch, arrays = me.kit.module, arrays_of(me)

    def by_hand(x, ids, weights, *matrices):
        narrow = (tensor.bfloat16() for tensor in matrices)
        return uc.moe_mlp(x.bfloat16(), ids, weights, *narrow, group=me.group)

    automatic = torch.autocast(me.device, torch.bfloat16)(partial(uc.moe_mlp, group=me.group))
    assert_same_steps(me, step(me, automatic, arrays), step(me, by_hand, arrays))


def test_only_the_first_products_are_saved_beside_the_inputs(me):
    arrays, saved = arrays_of(me), []
    note = me.kit.module.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tuple(tensor.shape)) or tensor, lambda tensor: tensor
    )
    with note:
        step(me, partial(uc.moe_mlp, group=me.group), arrays)
    rows = int((np.concatenate(arrays[1]) // 2 == me.rank).sum())
    assert saved == [(5, 5), (2, 6, 5), (2, 5, 3), (rows, 6)]


def test_borrowing_has_a_second_derivative(me):
    """Rank 1 serves expert 0, so the loss is the cube of its entry."""
    torch, w = me.kit.module, me.tensor(np.float32([2 + me.rank]), grad=True)
    ones = me.tensor(np.ones((2, 1), np.float32))
    d = uc.moe_dispatch(ones, me.tensor([[0], [0]]), ones, 2, spare_experts=1, group=me.group)
    (first,) = torch.autograd.grad((uc.moe_borrow(w, d.handle) ** 3).sum(), w, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), w)
    assert (first.item(), second.item()) == [(12, 12), (0, 0)][me.rank]


@pytest.mark.cpu_only
@pytest.mark.one_host
def test_a_backend_may_replace_the_layer(me):
    def doubled(call, connection):
        portable = call.portable()

        def run(inputs, outputs):
            portable(inputs, outputs)
            outputs[0] *= 2

        return run

    inputs = [*map(me.mine, arrays_of(me))]
    expected = uc.moe_mlp(*inputs, group=me.group)
    assert uc.explain("moe_mlp", *inputs, spare_experts=1, group=me.group).backends == ["shm"]
    with pytest.MonkeyPatch.context() as patch:
        offered = [*registry().implementations, Implementation("moe_mlp", "shm", "own", doubled)]
        patch.setattr(registry(), "implementations", offered)
        with me.group.split(0) as group:
            assert uc.explain("moe_mlp", *inputs, group=group).implementation == "shm.own"
            me.assert_same(uc.moe_mlp(*inputs, group=group), me.numpy(2 * expected))


@pytest.mark.cpu_only
@pytest.mark.one_host
def test_borrowing_can_be_explained(me):
    x, ids, weights, gate_up, _ = map(me.mine, arrays_of(me))
    d = uc.moe_dispatch(x, ids, weights, 4, spare_experts=1, group=me.group)
    assert uc.explain("moe_borrow", gate_up, d.handle).backends == ["shm"]
