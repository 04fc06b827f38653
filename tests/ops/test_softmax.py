"""The passes of a cross-entropy over its logits, against float64."""

import numpy as np
import pytest

from unicomm._ops.softmax import softmax_terms

pytestmark = [pytest.mark.frameworks("torch", "paddle"), pytest.mark.sizes(1)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_terms_and_their_gradient(me, dtype):
    wide = "float64" if dtype == "float64" else "float32"
    # Rows that start off a vector's boundary, more than one piece of them, and one beyond a piece.
    for rows, width in [(0, 3), (3, 1), (5, 13), (70, 4099), (2, 140_000)]:
        x = (me.random([rows, width]) * 4 - 50).astype(dtype)
        x[1:2], x[2:, 1::3] = -np.inf, -np.inf
        columns = me.rng.integers(0, width, rows).astype(np.int32)
        chosen, scales, addends = (me.random([rows], wide) for _ in range(3))
        logits = me.tensor(x, grad=True)
        peak, total, picked = softmax_terms(
            logits, me.tensor(columns), me.tensor(chosen), group=me.group
        )
        (total * me.tensor(scales) + picked * me.tensor(addends)).sum().backward()

        highest = np.maximum(x.astype(np.float64).max(1), np.finfo(wide).min)
        terms = np.exp(x.astype(np.float64) - highest[:, None])
        me.assert_same(peak, highest.astype(wide))
        me.assert_same(picked, chosen)
        me.assert_close(total, terms.sum(1), wide, scale=100)
        grad = terms * scales[:, None]
        grad[np.arange(rows), columns] += addends
        me.assert_close(logits.grad, grad, dtype)
