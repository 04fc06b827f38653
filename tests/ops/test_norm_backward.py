"""The norm's gradients in one pass, against float64."""

import itertools

import numpy as np
import pytest

from test_framework_kernels import own_kernels

pytestmark = [pytest.mark.cpu_only, pytest.mark.one_host, pytest.mark.sizes(1)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("uses_h", [True, False])
def test_at_every_tail_and_in_several_parts(me, dtype, uses_h):
    wide = "float64" if dtype == "float64" else "float32"
    shapes = [*([3, width] for width in range(1, 35)), [2, 25, 301], [1100, 17]]
    for shape, (weight_dtype, offset) in zip(shapes, itertools.cycle([(dtype, 0.0), (wide, 1.0)])):
        given = [*(me.random(shape, dtype) for _ in range(3)), me.random(shape[-1:], weight_dtype)]
        tensors = [me.tensor(each, "offset") for each in given]
        tensors[2] = tensors[2] if uses_h else None
        grad, grad_weight = own_kernels(me).rmsnorm_backward(*tensors, offset, 0.1)

        h, grad_normed, grad_h, weight = (each.astype(np.float64) for each in given)
        root = np.sqrt((h * h).mean(-1, keepdims=True) + 0.1)
        scaled = grad_normed * (weight + offset)
        exact = scaled / root - h * (scaled * h).mean(-1, keepdims=True) / root**3
        me.assert_close(grad, exact + grad_h * uses_h, dtype, scale=10)
        terms = (grad_normed * h / root).reshape(-1, shape[-1])
        me.assert_close(grad_weight, terms.sum(0), wide, scale=3 * len(terms) ** 0.5)


def test_threads_change_no_bits(me):
    tensors = [me.tensor(me.random(shape)) for shape in [[100, 301]] * 3 + [[301]]]
    alone, threaded = (
        own_kernels(me).with_threads(threads).rmsnorm_backward(*tensors, 0.0, 0.1)
        for threads in (1, 3)
    )
    for found, expected in zip(threaded, alone, strict=True):
        me.assert_same(found, me.numpy(expected))
