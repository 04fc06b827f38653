"""The passes of a cross-entropy over its logits, against float64."""

import numpy as np
import pytest

from test_framework_kernels import both_kernels, own_kernels
from unicomm.plugin import divided_cross_entropy

pytestmark = [pytest.mark.frameworks("torch", "paddle"), pytest.mark.sizes(1)]

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def cases(me, dtype):
    """Logits, targets and the loss's gradient, and then the exact loss and the logits' gradient."""
    # Rows that start off a vector's boundary, more than one piece of them, and one beyond a piece.
    for rows, width in [(0, 3), (3, 1), (5, 13), (70, 4099), (3, 140_000)]:
        x = (me.random([rows, width]) * 4 - 50).astype(dtype)
        target, factors = me.rng.integers(0, width, rows) // 3 * 3, me.random([rows], wide(dtype))
        x[2:, 1::3], target[1:2] = -np.inf, -1
        exact, counts = x.astype(np.float64), target >= 0
        x[1:2] = np.nan  # an ignored row may hold anything
        logs = exact - np.logaddexp.reduce(exact, 1, keepdims=True)
        slopes = np.exp(logs) - (np.arange(width) == target[:, None])
        loss = -logs[np.arange(rows), target * counts] * counts
        yield x, target, factors, loss, slopes * (factors * counts)[:, None]


def wide(dtype):
    return "float64" if dtype == "float64" else "float32"


def assert_right(me, dtype, loss, grad, exact_loss, exact_grad):
    me.assert_close(loss, exact_loss, wide(dtype), scale=100)
    scale = 100 if dtype == wide(dtype) else 3  # Paddle adds a long row from left to right
    me.assert_close(grad, exact_grad, dtype, scale=scale)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_loss_and_its_gradient(me, dtype):
    for x, target, factors, *exact in cases(me, dtype):
        target, widths = me.tensor(target), me.tensor(np.array(x.shape[1:]))
        for _ in range(3):  # the last takes the fast path
            logits = me.tensor(x, grad=True)
            loss = divided_cross_entropy(logits, target, widths, -1, group=me.group)
        (loss * me.tensor(factors)).sum().backward()
        assert_right(me, dtype, loss, logits.grad, *exact)


def check_kernels(me, dtype, choose=lambda me: [own_kernels(me).with_threads(3)]):
    """As the last of two ranks, where the first has three classes that are all -inf."""

    def empty(shape, dtype):
        return me.tensor(np.zeros(shape, dtype))

    for kernels in choose(me):
        for x, target, factors, *exact in cases(me, dtype):
            rows, widths = len(x), me.tensor(np.array([3, x.shape[1]]))
            ids = me.tensor(np.where(target < 0, target, target + 3))
            shards, terms = [me.tensor(np.full((rows, 3), -np.inf, dtype)), me.tensor(x)], []
            for rank, logits in enumerate(shards):
                own, columns = empty([1, 3, rows], wide(dtype)), empty([rows], "int32")
                kernels.softmax_terms(logits, ids, widths, rank, -1, own, columns)
                terms.append(me.numpy(own))
            loss, peaks, totals = (empty([rows], wide(dtype)) for _ in range(3))
            terms, grad = me.tensor(np.concatenate(terms)), me.tensor(np.ones_like(x))
            kernels.merge_softmax_terms(terms, columns, loss, peaks, totals)
            kernels.cross_entropy_backward(logits, peaks, totals, columns, me.tensor(factors), grad)
            assert_right(me, dtype, loss, grad, *exact)


@pytest.mark.one_host
@pytest.mark.parametrize("dtype", FLOATS)
def test_our_kernels_and_the_frameworks_operations(me, dtype):
    check_kernels(me, dtype, both_kernels)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_overflow_shows_in_the_loss_and_the_gradient(me, bad):
    x = me.random([2, 5000])
    x[1, 4500] = bad
    logits, target = me.tensor(x, grad=True), me.tensor(np.array([0, 0]))
    loss = divided_cross_entropy(logits, target, me.tensor(np.array([5000])), -1, group=me.group)
    loss.sum().backward()
    assert np.isfinite(me.numpy(loss)).tolist() == [True, False]
    assert np.isfinite(me.numpy(logits.grad)).all(1).tolist() == [True, False]


@pytest.mark.cpu_only
@pytest.mark.parametrize("stray", [-2, 5, 2**63 - 1])
def test_a_target_that_is_no_ranks_class(me, stray):
    logits, target, widths = me.random([2, 5]), np.array([4, stray]), np.array([5])
    with me.group.split(0) as group, pytest.raises(IndexError, match=f"target holds {stray},"):
        divided_cross_entropy(*map(me.tensor, (logits, target, widths)), -1, group=group)
