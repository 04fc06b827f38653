"""What the CUDA kernel for quantised reductions is told to read and write. This needs no GPU."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from unicomm_cuda._slicing import quantized_slices

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    "sizes", [(0, 2, 4), (1, 0, 1), (32, 0, 7), (64, 32, 0), (0, 0, 0)], ids=str
)
def test_slices_hold_their_ranks_elements_and_no_others(sizes):
    for others in itertools.product((0, 1, 3), (0, 1, 40, 64)):
        for dim in range(3):
            shape = [*others[:dim], sum(sizes), *others[dim:]]
            x = np.arange(np.prod(shape)).reshape(shape)
            params = {"quant": "mxfp8", "dim": dim, "sizes": sizes}
            inputs = [SimpleNamespace(shape=shape)]
            slices, pitch = quantized_slices(
                SimpleNamespace(op="reduce_scatter", inputs=inputs, params=params)
            )
            for found, part in zip(slices, np.split(x, np.cumsum(sizes[:-1]), dim), strict=True):
                rows = np.arange(max(found.rows, 1))  # the kernel always takes the first
                groups, within = np.divmod(rows, max(found.group_rows, 1))
                starts = found.first + groups * pitch + within * found.width
                elements = starts[:, None] + np.arange(found.width)
                assert elements.ravel().tolist() == part.ravel().tolist(), (shape, dim)
                assert found.first < max(x.size, 1)
