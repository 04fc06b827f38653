"""The kernels around the experts' GEMMs and for spares: our own, and the framework's form."""

import numpy as np
import pytest

import dense
from tensors import FLOATS
from test_framework_kernels import both_kernels, rounded
from unicomm._conformance.moe_mlp import activated
from unicomm.plugin import ACTIVATIONS, Buckets

pytestmark = [pytest.mark.one_host, pytest.mark.sizes(1), pytest.mark.frameworks("torch", "paddle")]


def garbage(me, shape, dtype):
    return me.tensor(np.full(shape, 7, dtype))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(me, activation):
    for dtype, width in zip(FLOATS, (37, 296, 21, 5), strict=True):
        hidden, grad = (3 * me.random([6, n * width]) for n in (2, 1))
        hidden[0, :4] = -200, -30, 30, 200
        hidden, grad, weights = hidden.astype(dtype), grad.astype(dtype), me.random([6, 1])
        g, u = np.split(dense.wide(hidden), 2, 1)
        active, weighted = activated(activation, g), dense.wide(grad) * weights
        slope = activated(activation, g + 1e-30j).imag / 1e-30
        for kernels in both_kernels(me):
            given = activation, me.tensor(hidden, "offset"), me.tensor(weights)
            given += (me.tensor(np.int32([6])),)
            out, in_place = garbage(me, g.shape, dtype), me.tensor(grad)
            grads = garbage(me, hidden.shape, dtype), garbage(me, (6, 1), "float32")
            kernels.activate(*given, out)
            kernels.activate_backward(*given, in_place, *grads)
            for found, expected in (
                (out, active * u * weights),
                (in_place, active * u * weights),
                (grads[0], np.hstack([weighted * u * slope, weighted * active])),
            ):
                for row in range(6):  # the first has a scale of its own
                    me.assert_close(found[row], expected[row], dtype)
            me.assert_close(grads[1], (dense.wide(grad) * active * u).sum(1, keepdims=True))


def test_the_gradients_of_weighted_rows(me):
    for dtype in FLOATS:
        wide = "float64" if dtype == "float64" else "float32"
        grad, y = (me.random([2, 3, 269], dtype) for _ in range(2))
        weights = me.random([2, 3, 1], wide)
        grad[1, 1] = 0
        scaled = rounded(grad.astype(wide) * weights + 0, dtype)
        dots = (dense.wide(grad) * dense.wide(y)).sum(-1, keepdims=True)
        y[1, 1], weights[1, 1] = np.nan, np.inf
        for kernels in both_kernels(me):
            for grad_weights in (None, garbage(me, weights.shape, wide)):
                rows = me.tensor(grad, "offset")
                kernels.weigh_backward(rows, me.tensor(y), me.tensor(weights), grad_weights)
                me.assert_same(rows, scaled)
            me.assert_close(grad_weights, dots, wide)


def test_rows_that_the_device_picks(me):
    whole, part = me.random([7, 13]), me.random([4, 13])
    fallback, own = both_kernels(me)
    own._in_framework_ops = lambda: fallback  # the CPU never needs these
    for kernels in (fallback, own):
        bounds = [me.tensor(np.int32([bound])) for bound in (2, 5)]
        tensors = me.tensor(whole), me.tensor(part)
        kernels.copy_span(tensors[0], *bounds, tensors[1], False)
        me.assert_same(tensors[0], np.vstack([whole[:2], part[:3], whole[5:]]))
        kernels.copy_span(me.tensor(whole), *bounds, tensors[1], True)
        me.assert_same(tensors[1], np.vstack([whole[2:5], part[3:]]))

        out, expected = me.tensor(whole), whole.copy()
        kernels.add_rows(me.tensor(part), me.tensor(np.int32([6, -1, 0, 6])), out)
        expected[[6, 0]] = whole[6] + part[0] + part[3], whole[0] + part[2]
        me.assert_same(out, expected)

        out = me.tensor(part.reshape(4, 1, 13))
        kernels.zero_idle(me.tensor(np.int32([0, 2, 2, 3])), out)
        me.assert_same(out, np.where([[0], [1], [0], [1]], part, np.float32(0))[:, None])


def test_running_totals(me):
    counts = me.rng.integers(0, 1000, 70)
    for kernels in both_kernels(me):
        me.assert_same(kernels.running_totals(me.tensor(counts)), np.int32(counts.cumsum()))


def assigned(me, kernels, all_ids, local, spares, slack=0):
    """The experts that the spares serve, and all ranks' new ids."""
    size, servers = len(all_ids), []
    counts = np.stack([np.bincount(ids[ids >= 0], minlength=size * local) for ids in all_ids])
    for rank, ids in enumerate(all_ids):
        loans, given = garbage(me, (3, size, spares), "int64"), me.tensor(np.int32(ids))
        position, out = (garbage(me, ids.shape, "int32") for _ in range(2))
        scratch = garbage(me, size * local, "int64"), garbage(me, ids.size, "int32")
        kernels.sort_ids(given, Buckets(0, 1, size * local), *scratch, position, None)
        kernels.plan_loans(me.tensor(counts), rank, slack, loans)
        kernels.assign_slots(given, position, loans, local, out)
        servers.append(me.numpy(out))
    return me.numpy(loans)[0], np.concatenate(servers, None)


def test_any_plan_serves_each_slot_with_its_expert(me):
    fallback, own = both_kernels(me)
    for trial in range(120):
        size, local, spares = (int(me.rng.integers(1, most)) for most in (9, 6, 7))
        shares = me.rng.dirichlet([me.rng.choice([0.05, 0.5, 20])] * (size * local + 1))
        tokens = me.rng.integers(1, 30, size)
        all_ids = [me.rng.choice(len(shares), (count, 3), p=shares) - 1 for count in tokens]
        lent, servers = assigned(me, own, all_ids, local, spares)
        ids = np.concatenate(all_ids, None)
        held = np.hstack([np.arange(size * local).reshape(size, local), lent])
        np.testing.assert_array_equal(np.append(held, -1)[servers], ids)
        loads = np.bincount(servers[ids >= 0] // (local + spares), minlength=size)
        before, mean = np.bincount(ids[ids >= 0] // local, minlength=size), -(-loads.sum() // size)
        assert (loads <= np.maximum(before, mean)).all()
        # The plan stops only when the ranks are even, or no short rank has a spare left.
        assert loads.max() == mean or (spares < local and (lent[loads < mean] >= 0).all())
        if trial % 4 == 0 and size * size * spares < 60:
            for theirs, ours in zip(
                assigned(me, fallback, all_ids, local, spares), (lent, servers), strict=True
            ):
                np.testing.assert_array_equal(theirs, ours)


def test_a_rank_within_the_slack_lends_nothing(me):
    for kernels in both_kernels(me):
        for busier, slack, expected in ((102, 2, -1), (103, 2, 0), (101, 0, 0)):
            all_ids = [np.zeros((busier, 1), int), np.ones((200 - busier, 1), int)]
            assert assigned(me, kernels, all_ids, 1, 1, slack)[0].tolist() == [[-1], [expected]]
