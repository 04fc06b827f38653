from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unicomm.plugin import Device, DType, Framework, Spec, Tensor

_CPU = Device("cpu")
# The data pointer follows the object header in NumPy's stable C struct. `ndarray.ctypes` takes
# longer than a small all-reduce.
_DATA_OFFSET = object.__basicsize__
_read_pointer = ctypes.c_size_t.from_address

#: Structured types cannot be rebuilt from their names, so each is kept as it is met.
_NATIVE: dict[str, np.dtype[np.generic]] = {}


@functools.cache
def _dtype(native: np.dtype[np.generic]) -> DType:
    if native.hasobject or native.kind == "T":
        raise TypeError(f"has dtype {native}, which holds pointers and cannot travel")
    _NATIVE[str(native)] = native
    return DType(str(native), native.itemsize)


def _native(dtype: DType) -> np.dtype[np.generic]:
    if dtype.name not in _NATIVE:
        if dtype.name.startswith(("bfloat", "float8")):
            import ml_dtypes  # noqa: F401  (teaches NumPy these names, in most of a second)
        _NATIVE[dtype.name] = np.dtype(dtype.name)
    return _NATIVE[dtype.name]


class NumPy(Framework):
    name = "numpy"
    tensor_type = np.ndarray
    namespace = np

    def spec(self, tensor: Tensor) -> Spec:
        if isinstance(tensor, np.ma.MaskedArray):
            raise TypeError("is a masked array, whose mask cannot travel")
        return Spec(tensor.shape, _dtype(tensor.dtype), _CPU)

    def key(self, tensor: Tensor) -> tuple[Any, ...]:
        return type(tensor), tensor.shape, tensor.dtype, tensor.flags.writeable

    def dtype_name(self, dtype: object) -> str | None:
        is_scalar_type = isinstance(dtype, type) and issubclass(dtype, np.generic)
        return str(np.dtype(dtype)) if is_scalar_type or isinstance(dtype, np.dtype) else None  # type: ignore[call-overload]

    def alias(self, tensor: Tensor) -> Tensor:
        return tensor.view()

    def pointer(self, tensor: Tensor) -> int:
        return _read_pointer(id(tensor) + _DATA_OFFSET).value

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return tuple(tensor.strides)

    def is_dense(self, tensor: Tensor) -> bool:
        return bool(tensor.flags.c_contiguous)

    def is_writable(self, tensor: Tensor) -> bool:
        return bool(tensor.flags.writeable)

    def empty(self, spec: Spec) -> Tensor:
        return np.empty(spec.shape, _native(spec.dtype))

    def zeros(self, spec: Spec) -> Tensor:
        return np.zeros(spec.shape, _native(spec.dtype))

    def from_ints(self, values: Sequence[int], device: Device) -> Tensor:
        return np.array(values, np.int64)

    def copy(self, target: Tensor, source: Tensor) -> None:
        np.copyto(target, source)

    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.astype(_native(dtype), copy=False)

    def transpose(self, matrix: Tensor) -> Tensor:
        return matrix.T

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        wide = np.float64 if 8 in (a.itemsize, out.itemsize) else np.float32  # BLAS has no others
        a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
        product = np.matmul(a, b, out=out if out.dtype == wide else None)
        if bias is not None:
            product += bias.astype(wide, copy=False)
        if product is not out:
            np.copyto(out, product, casting="unsafe")

    def add_to(self, target: Tensor, addend: Tensor) -> None:
        wide = np.float64 if 8 in (target.itemsize, addend.itemsize) else np.float32
        np.add(target, addend, out=target, dtype=wide, casting="unsafe")
