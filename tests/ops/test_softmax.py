"""The passes of a cross-entropy over its logits, against float64."""

import numpy as np
import pytest

from unicomm.plugin import divided_cross_entropy

pytestmark = [pytest.mark.frameworks("torch", "paddle"), pytest.mark.sizes(1)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_loss_and_its_gradient(me, dtype):
    wide = "float64" if dtype == "float64" else "float32"
    scale = 100 if dtype == wide else 3  # Paddle adds a long row from left to right
    # Rows that start off a vector's boundary, more than one piece of them, and one beyond a piece.
    for rows, width in [(0, 3), (3, 1), (5, 13), (70, 4099), (3, 140_000)]:
        x = (me.random([rows, width]) * 4 - 50).astype(dtype)
        target, factors = me.rng.integers(0, width, rows) // 3 * 3, me.random([rows], wide)
        x[2:, 1::3], target[1:2] = -np.inf, -1
        exact, counts = x.astype(np.float64), target >= 0
        x[1:2] = np.nan  # an ignored row may hold anything
        logits = me.tensor(x, grad=True)
        loss = divided_cross_entropy(
            logits, me.tensor(target), me.tensor(np.array([width])), -1, group=me.group
        )
        (loss * me.tensor(factors)).sum().backward()

        logs = exact - np.logaddexp.reduce(exact, 1, keepdims=True)
        me.assert_close(loss, -logs[np.arange(rows), target * counts] * counts, wide, scale=100)
        grad = np.exp(logs) - (np.arange(width) == target[:, None])
        me.assert_close(logits.grad, grad * (factors * counts)[:, None], dtype, scale=scale)
