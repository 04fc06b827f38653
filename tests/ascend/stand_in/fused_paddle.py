"""Fakes of the two custom ops of Paddle's NPU plugin, with the arguments that its source has."""

import numpy as np
import paddle

from . import halves_paddle, kernels

__all__ = ["fused_allgather_mm", "fused_mm_reduce_scatter"]

halves_paddle.install()


def fused_allgather_mm(x1, x2, bias, hcom, world_size, gather_index, gather_output, comm_turn):
    assert (gather_index, gather_output, comm_turn) == (0, True, 0)
    kernels.calls["fused_allgather_mm"] += 1
    results = kernels.gather_matmul(*_operands(x1, x2, bias, hcom, world_size))
    return [_like(x1, result) for result in results]


def fused_mm_reduce_scatter(x1, x2, bias, hcom, world_size, reduce_op, comm_turn):
    assert (reduce_op, comm_turn) == ("sum", 0)
    kernels.calls["fused_mm_reduce_scatter"] += 1
    return _like(x1, kernels.matmul_scatter(*_operands(x1, x2, bias, hcom, world_size)))


def _operands(x1, x2, bias, name, size):
    assert x1.is_contiguous()
    assert x2.is_contiguous()
    a, b = (x.numpy().view(x.dtype.name.lower()) for x in (x1, x2))
    kernels.check_halves(a)
    kernels.check_matmul(a, b, name, size, bias)
    return a, b, name, size


def _like(tensor, values):
    return paddle.to_tensor(values.astype(np.float32), place=tensor.place).astype(tensor.dtype)
