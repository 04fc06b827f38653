"""The local tensor operations that the benchmarks need, in NumPy, torch and Paddle."""

from __future__ import annotations

import importlib
from typing import Any

import ml_dtypes
import numpy as np

from ..._contracts.spec import Tensor


class NumPyArrays:
    def __init__(self, dtype: str) -> None:
        self.xp: Any = np
        self.name, self.dtype_name = f"NumPy {np.__version__}", dtype
        self.dtype: Any = np.dtype(getattr(ml_dtypes, dtype, dtype))
        self.limits, self.itemsize = ml_dtypes.finfo(self.dtype), int(self.dtype.itemsize)

    def tensor(self, values: Any) -> Tensor:
        """A copy of a NumPy array, in the dtype under test."""
        return values.astype(self.dtype)

    def empty(self, *shape: int) -> Tensor:
        return self.xp.empty(shape, dtype=self.dtype)

    def values(self, tensor: Tensor) -> Any:
        """A float32 NumPy array."""
        return tensor.astype(np.float32, copy=False)

    def memory(self, tensor: Tensor) -> Any:
        """A NumPy view of a dense tensor's bytes."""
        return tensor.view(np.uint8)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if self.itemsize == 2:  # NumPy has no BLAS for these
            return self.tensor(self.values(a) @ self.values(b))
        return a @ b

    def rows(self, matrix: Tensor, index: Tensor) -> Tensor:
        return matrix.take(index, 0)

    def weighted_rows(self, matrix: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """Row t is the sum over k of `weights[t, k] * matrix[index[t, k]]`."""
        return self.matmul(weights[:, None], matrix[index])[:, 0]

    def argsort(self, keys: Tensor) -> Tensor:
        return np.argsort(keys, kind="stable")

    def repeat(self, values: Tensor, counts: Tensor) -> Tensor:
        return np.repeat(values, counts)


class TorchArrays(NumPyArrays):
    def __init__(self, dtype: str) -> None:
        super().__init__(dtype)
        self.xp = importlib.import_module("torch")
        self.name, self.dtype = f"torch {self.xp.__version__}", getattr(self.xp, dtype)

    def tensor(self, values: Any) -> Tensor:
        return self.xp.tensor(values, dtype=self.dtype)

    def values(self, tensor: Tensor) -> Any:
        return tensor.float().numpy()

    def memory(self, tensor: Tensor) -> Any:
        if not tensor.numel():  # an empty tensor's strides can forbid the view
            return np.empty(0, np.uint8)
        return tensor.view(self.xp.uint8).numpy()

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def rows(self, matrix: Tensor, index: Tensor) -> Tensor:
        return matrix.index_select(0, index)

    def weighted_rows(self, matrix: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        bag = self.xp.nn.functional.embedding_bag
        return bag(index, matrix, mode="sum", per_sample_weights=weights)

    def argsort(self, keys: Tensor) -> Tensor:
        return self.xp.argsort(keys, stable=True)

    def repeat(self, values: Tensor, counts: Tensor) -> Tensor:
        return values.repeat_interleave(counts)


class PaddleArrays(NumPyArrays):
    def __init__(self, dtype: str) -> None:
        super().__init__(dtype)
        self.xp = importlib.import_module("paddle")
        self.xp.set_device("cpu")
        self.name, self.dtype = f"Paddle {self.xp.__version__}", getattr(self.xp, dtype)

    def tensor(self, values: Any) -> Tensor:
        return self.xp.to_tensor(values).astype(self.dtype)

    def values(self, tensor: Tensor) -> Any:
        return tensor.astype("float32").numpy()

    def memory(self, tensor: Tensor) -> Any:
        if 0 in tensor.shape:
            return np.empty(0, np.uint8)
        return np.from_dlpack(tensor.view(self.xp.uint8))

    def rows(self, matrix: Tensor, index: Tensor) -> Tensor:
        return self.xp.gather(matrix, index)

    def weighted_rows(self, matrix: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        picked = self.rows(matrix, index.flatten()).reshape([*index.shape, -1])
        return self.matmul(weights[:, None], picked)[:, 0]

    def argsort(self, keys: Tensor) -> Tensor:
        return self.xp.argsort(keys, stable=True)

    def repeat(self, values: Tensor, counts: Tensor) -> Tensor:
        return self.xp.repeat_interleave(values, counts)


ARRAYS = {"numpy": NumPyArrays, "torch": TorchArrays, "paddle": PaddleArrays}
