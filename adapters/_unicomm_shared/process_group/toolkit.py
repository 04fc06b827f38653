"""What a process group needs of its framework, beyond what the ops do."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from unicomm.plugin import Device, Framework, Streams, Tensor


class Toolkit(ABC):
    def __init__(self, framework: Framework) -> None:
        self.framework = framework

    @abstractmethod
    def unrecorded(self) -> AbstractContextManager[Any]:
        """Lets this thread write to any tensor, unseen by autograd."""

    @abstractmethod
    def to_host(self, tensor: Tensor) -> Tensor:
        """A CPU copy of a device tensor, made on the current stream and complete on return."""

    @abstractmethod
    def from_host(self, target: Tensor, source: Tensor) -> None:
        """Copies a CPU tensor to a device tensor with any strides, on the current stream."""

    def streams(self, device: Device) -> Streams | None:
        """For messages, which other threads queue too. With None they pass through the host."""
        return self.framework.streams(device)

    def count(self, tensor: Tensor) -> int:
        return math.prod(tensor.shape)

    def flat(self, tensor: Tensor) -> Tensor:
        """A vector: a view if the tensor is dense, and else perhaps a copy."""
        return self.framework.reshape(self.framework.dense(tensor), [self.count(tensor)])

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """All their elements, in one new vector."""
        ops = self.framework.tensor_ops(self.framework.device(tensors[0]))
        return ops.concatenate([self.flat(tensor) for tensor in tensors], 0)
