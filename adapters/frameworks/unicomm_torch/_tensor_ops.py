from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from unicomm.plugin import DType, Tensor, TensorOps


class TorchOps(TensorOps):
    @contextlib.contextmanager
    def plain(self) -> Iterator[None]:
        # Unlike no_grad, this may also write to tensors that were made in inference mode.
        with torch.inference_mode(), torch._C._DisableAutocast():
            yield

    def full(self, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        native = getattr(torch, dtype.name)
        return torch.full(tuple(shape), value, dtype=native, device=str(self.device))

    def arange(self, length: int) -> Tensor:
        return torch.arange(length, dtype=torch.int32, device=str(self.device))

    def view(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.view(getattr(torch, dtype.name))

    def narrow(self, values: Tensor, dtype: DType) -> Tensor:
        return values.to(getattr(torch, dtype.name))

    def concatenate(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        return torch.cat(tuple(tensors), dim)

    def take(self, rows: Tensor, index: Tensor) -> Tensor:
        return rows.index_select(0, index)

    def add_at(self, length: int, index: Tensor, values: Tensor) -> Tensor:
        return values.new_zeros(length).index_add(0, index, values)

    def argsort(self, keys: Tensor) -> Tensor:
        return torch.sort(keys, dim=-1, stable=True).indices

    def largest(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.amax(dim)

    def cumsum(self, vector: Tensor) -> Tensor:
        return vector.cumsum(0, dtype=vector.dtype)

    def host_word(self) -> Tensor:
        return torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=self.device.type != "cpu")

    def post(self, word: Tensor, source: Tensor) -> None:
        word.copy_(source, non_blocking=True)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            getattr(torch, self.device.type).current_stream(self.device.ordinal).synchronize()
