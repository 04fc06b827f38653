"""The few tensor operations from which the local steps are built on any device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from .spec import Device, DType, Tensor


class TensorOps(ABC):
    """A framework's operations on one device. Only `synchronize` may wait for the device.

    The tensors must also have slicing and, between two of one type, with broadcasting:
    `+ - * /`, `//`, `& | ^` and the comparisons.
    """

    def __init__(self, device: Device) -> None:
        self.device = device

    @abstractmethod
    def plain(self) -> AbstractContextManager[Any]:
        """Turns off autograd and automatic mixed precision."""

    @abstractmethod
    def full(self, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        """Filled on the device, with no copy from the host."""

    @abstractmethod
    def arange(self, length: int) -> Tensor:
        """int32."""

    @abstractmethod
    def view(self, tensor: Tensor, dtype: DType) -> Tensor:
        """A dense tensor's memory as another type of the same size."""

    @abstractmethod
    def narrow(self, values: Tensor, dtype: DType) -> Tensor:
        """float32 as a 16-bit float, to the nearest value and ties to even, subnormals too."""

    @abstractmethod
    def concatenate(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        """Joins the tensors along `dim`."""

    @abstractmethod
    def take(self, rows: Tensor, index: Tensor) -> Tensor:
        """`rows[index]`, for an int32 vector of numbers in range."""

    @abstractmethod
    def add_at(self, length: int, index: Tensor, values: Tensor) -> Tensor:
        """Entry i of the result sums the `values` whose `index` is i. All are int32 vectors."""

    @abstractmethod
    def argsort(self, keys: Tensor) -> Tensor:
        """Stable, along the last dimension."""

    @abstractmethod
    def largest(self, tensor: Tensor, dim: int) -> Tensor:
        """Without that dimension."""

    @abstractmethod
    def cumsum(self, vector: Tensor) -> Tensor:
        """In the vector's type."""

    @abstractmethod
    def host_word(self) -> Tensor:
        """An int64 `[1]` in host memory that holds 0, pinned where the framework can pin."""

    @abstractmethod
    def post(self, word: Tensor, source: Tensor) -> None:
        """Queues a copy to a `host_word` on the current stream."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the current stream."""
