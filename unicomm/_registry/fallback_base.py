"""What the local steps in a framework's own operations are built from.

No shape depends on data, and nothing waits for the device. Accelerators often lack shifts, integer
sorts, float8 and unsigned types, so none is used. Every constant is a tensor: given a Python
number, frameworks divide by its reciprocal, lose the sign of a zero or copy it from the host.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from .._contracts.framework import Framework
from .._contracts.kernels import Kernels
from .._contracts.spec import INT32, INT64, UINT8, Device, DType, Tensor

P = ParamSpec("P")
T = TypeVar("T")
K = TypeVar("K", bound="TensorOpsKernels")

#: By size, the type in which bits move.
WORDS = {1: UINT8, 2: DType("int16", 2), 4: INT32, 8: INT64}


def plain(
    method: Callable[Concatenate[K, P], T],
) -> Callable[Concatenate[K, P], T]:
    """Runs a step with autograd and mixed precision off."""

    @functools.wraps(method)
    def guarded(self: K, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._ops.plain():
            return method(self, *args, **kwargs)

    return guarded


class TensorOpsKernels(Kernels):
    def __init__(self, framework: Framework, device: Device) -> None:
        super().__init__(framework, device)
        self._ops, self._xp = framework.tensor_ops(device), framework.namespace
        self._cast, self._reshape = framework.cast, framework.reshape

    def _round(self, values: Tensor, out: Tensor) -> None:
        """Stores floats. Which NaN an operation returns varies, so results use only one."""
        dtype = self.framework.spec(out).dtype
        word, nan = WORDS[dtype.itemsize], (1 << 8 * dtype.itemsize - 1) - 1
        bits = self._ops.view(
            self._ops.narrow(values, dtype) if dtype.itemsize == 2 else values, word
        )
        bits = self._cast(bits, WORDS[max(dtype.itemsize, 4)])  # Paddle cannot select int16
        self._store(self._cast(self._where(values == values, bits, nan), word), out)

    def _store(self, values: Tensor, out: Tensor) -> None:
        """Copies the bits of as many elements, of the same size, as `out` has."""
        if 0 not in out.shape:
            target = self._ops.view(self._flat(out), self.framework.spec(values).dtype)
            self.framework.copy(target, self._flat(values))

    def _fill(self, out: Tensor, value: int) -> None:
        spec = self.framework.spec(out)
        self._store(self._ops.full([spec.numel], value, spec.dtype), out)

    def _where(self, condition: Tensor, yes: Tensor | float, no: Tensor | float) -> Tensor:
        if isinstance(yes, int | float):
            yes = self._number(yes, self.framework.spec(no).dtype)
        else:
            no = self._number(no, self.framework.spec(yes).dtype)
        return self._xp.where(condition, yes, no)

    def _least(self, integers: Tensor, limit: int) -> Tensor:
        return self._xp.minimum(integers, self._int(limit))

    def _most(self, integers: Tensor, limit: int) -> Tensor:
        return self._xp.maximum(integers, self._int(limit))

    def _flat(self, tensor: Tensor) -> Tensor:
        return self._reshape(tensor, (math.prod(tensor.shape),))

    def _number(self, value: float, dtype: DType) -> Tensor:
        return self._ops.full([], value, dtype)

    def _int(self, value: int) -> Tensor:
        return self._number(value, INT32)
