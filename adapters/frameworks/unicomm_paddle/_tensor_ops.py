from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle

from unicomm.plugin import DType, Tensor, TensorOps

from ._framework import _core, _native, _place, _without_amp

#: Ascend's plugin can fill, join and gather only these. Other types would go through the host.
_MOVED_ON_NPU = {
    *(paddle.bool, paddle.int32, paddle.int64),
    *(paddle.float16, paddle.float32, paddle.float64),
}
_CARRIERS = {2: paddle.float16, 4: paddle.int32, 8: paddle.int64}


@functools.cache
def _casts_on_cpu(device_type: str) -> bool:
    """A plugin's device borrows the CPU's kernels where it has none."""
    if device_type in ("cpu", "cuda"):
        return device_type == "cpu"
    kernels = _core._get_registered_phi_kernels("function")["cast"]
    return not any(device_type in key and "float32" in key for key in kernels)


class PaddleOps(TensorOps):
    @contextlib.contextmanager
    def plain(self) -> Iterator[None]:
        with paddle.no_grad(), _without_amp():
            yield

    def full(self, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        if (
            dtype.name in ("int8", "uint8", "int16")
            and self.device.type == "npu"
            and 0 not in shape
        ):
            words = paddle._C_ops.full(list(shape), value, paddle.int32, _place(self.device))
            return paddle._C_ops.cast(words, _native(dtype.name))
        return paddle._C_ops.full(list(shape), value, _native(dtype.name), _place(self.device))

    def arange(self, length: int) -> Tensor:
        # Paddle's arange keeps its bounds in tensors, and reads them back from the device.
        ones = paddle._C_ops.full([length], 1, paddle.int32, _place(self.device))
        return self.cumsum(ones) - ones

    def view(self, tensor: Tensor, dtype: DType) -> Tensor:
        return _viewed(tensor, _native(dtype.name))

    def narrow(self, values: Tensor, dtype: DType) -> Tensor:
        if dtype.name == "float16" and _casts_on_cpu(self.device.type):
            # The CPU's cast rounds subnormals wrongly. Adding 0.5 rounds to their step, 2^-24.
            magnitude = values.abs()
            steps = paddle.copysign((magnitude + 0.5) - 0.5, values)
            values = paddle.where(magnitude < 2.0**-14, steps, values)
        return paddle._C_ops.cast(values, _native(dtype.name))

    def concatenate(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        return self._move(lambda *parts: paddle.concat(list(parts), dim), *tensors)

    def take(self, rows: Tensor, index: Tensor) -> Tensor:
        return self._move(lambda source: paddle.gather(source, index, axis=0), rows)

    def add_at(self, length: int, index: Tensor, values: Tensor) -> Tensor:
        zeros = paddle._C_ops.full([length], 0, values.dtype, _place(self.device))
        return paddle.scatter_nd_add(zeros, index.unsqueeze(-1), values)

    def argsort(self, keys: Tensor) -> Tensor:
        return paddle.argsort(keys, axis=-1, stable=True)

    def largest(self, tensor: Tensor, dim: int) -> Tensor:
        return paddle.max(tensor, axis=dim)  # few devices have amax

    def cumsum(self, vector: Tensor) -> Tensor:
        return paddle._C_ops.cumsum(vector, 0, False, False, False)

    def host_word(self) -> Tensor:
        word = paddle._C_ops.full([1], 0, paddle.int64, paddle.CPUPlace())
        return word.pin_memory() if self.device.type == "cuda" else word

    def post(self, word: Tensor, source: Tensor) -> None:
        word.copy_(source, False)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            paddle.device.current_stream(_place(self.device)).synchronize()

    def _move(self, op: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Runs an op that only moves elements, in a type for which the device has it."""
        dtype, size = tensors[0].dtype, tensors[0].element_size()
        if self.device.type != "npu" or dtype in _MOVED_ON_NPU or size > 8:
            return op(*tensors)
        if not (filled := [tensor for tensor in tensors if 0 not in tensor.shape]):
            return op(*tensors)
        if size == 1:  # float16 holds every byte
            cast = paddle._C_ops.cast
            halves = (cast(_viewed(tensor, paddle.uint8), paddle.float16) for tensor in filled)
            return _viewed(cast(op(*halves), paddle.uint8), dtype)
        return _viewed(op(*(_viewed(tensor, _CARRIERS[size]) for tensor in filled)), dtype)


def _viewed(tensor: Tensor, native: Any) -> Tensor:
    return tensor if tensor.dtype == native else tensor.view(native)
