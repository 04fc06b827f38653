"""What unicomm knows about a tensor, whichever framework owns it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

#: A tensor of any framework. Only its `Framework` may look inside it.
Tensor = Any


class DType(NamedTuple):
    """An element type, by its NumPy name."""

    name: str
    itemsize: int

    def __str__(self) -> str:
        return self.name


FLOAT16, BFLOAT16 = DType("float16", 2), DType("bfloat16", 2)
FLOAT32, FLOAT64 = DType("float32", 4), DType("float64", 8)
UINT8, INT32, INT64 = DType("uint8", 1), DType("int32", 4), DType("int64", 8)

FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
INTEGERS = tuple(DType(f"{sign}int{8 * size}", size) for size in (1, 2, 4, 8) for sign in ("", "u"))


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on a float type runs."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


class Device(NamedTuple):
    """Where a tensor lives: a type such as "cpu", "cuda" or "npu", and the device's number."""

    type: str
    ordinal: int = 0

    def __str__(self) -> str:
        return "cpu" if self.type == "cpu" else f"{self.type}:{self.ordinal}"


CPU = Device("cpu")


class Spec(NamedTuple):
    """A tensor's shape, element type and device."""

    shape: tuple[int, ...]
    dtype: DType
    device: Device

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape with all dimensions but the last folded into one."""
        return math.prod(self.shape[:-1]), self.shape[-1]

    def like(self, shape: Iterable[int] | None = None, dtype: DType | None = None) -> Spec:
        """This spec with another shape or dtype."""
        return Spec(self.shape if shape is None else tuple(shape), dtype or self.dtype, self.device)

    def resized(self, dim: int, length: int) -> Spec:
        """This spec with another length along `dim`."""
        return self.like((*self.shape[:dim], length, *self.shape[dim + 1 :]))

    def text(self, *private_dims: int) -> str:
        """`float32[*, 8]`, with a star for each length that may differ between ranks."""
        lengths = ("*" if dim in private_dims else str(n) for dim, n in enumerate(self.shape))
        return f"{self.dtype}[{', '.join(lengths)}]"

    def __str__(self) -> str:
        return self.text()
