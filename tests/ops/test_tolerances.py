"""The conformance cases' bounds pass correct arithmetic, and still catch a small fault."""

import functools
from unittest import mock

import numpy as np
import pytest

import unicomm as uc
from unicomm._conformance import dense
from unicomm._conformance.cases import model_shapes
from unicomm._conformance.rank import Rank, Team

pytestmark = pytest.mark.cpu_only


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(4)
def test_a_gradient_whose_terms_cancel(me):
    model_shapes.moe_gradients(me)  # with these inputs, a rank's gates get almost no gradient


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_a_gradient_that_is_a_tenth_off_is_caught(me):
    def combine(y, handle, weights, plain=uc.moe_combine):
        weights.register_hook(lambda grad: 1.1 * grad)
        return plain(y, handle, weights=weights)

    caught = pytest.raises(AssertionError, match="Not equal to tolerance")
    with mock.patch("unicomm.moe_combine", combine), caught:
        model_shapes.moe_gradients(me)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("size", [4, 16, 64])
def test_a_sum_that_is_rounded_after_each_rank(size, dtype):
    me = Rank(0, Team("numpy", size), "cpu", {})
    for _ in range(200):
        parts = me.each([14], dtype)
        exact = sum(map(dense.wide, parts))
        me.assert_close(functools.reduce(np.add, parts), exact, dtype)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        me.assert_close(dense.reduce(parts[1:]), exact, dtype)
