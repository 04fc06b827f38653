"""The methods of a vLLM communicator, in terms of unicomm's ops. Ranks count within the group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import unicomm as uc
from unicomm.plugin import Tensor

Sizes = Sequence[int] | None


class Collectives:
    """Comes before vLLM's class among a communicator's bases."""

    group: uc.Group
    device: Any

    def all_reduce(self, input_: Tensor) -> Tensor:
        # vLLM's operator tells the compiler that the result has the input's strides.
        out = None if input_.is_contiguous() else torch.empty_like(input_)
        return uc.all_reduce(input_, out=out, group=self.group)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return uc.all_gather(input_, dim=dim, group=self.group)

    def all_gatherv(self, input_: Tensor | list[Tensor], dim: int = 0, sizes: Sizes = None) -> Any:
        if torch.is_tensor(input_):
            return uc.all_gather(input_, dim=dim, sizes=sizes, group=self.group)
        return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return uc.reduce_scatter(input_, dim=dim, group=self.group)

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: Sizes = None) -> Tensor:
        return uc.reduce_scatter(input_, dim=dim, sizes=sizes, group=self.group)

    def reduce_scatterv_into_output(
        self, input_: Tensor, output: Tensor, dim: int = -1, sizes: Sizes = None
    ) -> Tensor:
        return uc.reduce_scatter(input_, dim=dim, sizes=sizes, out=output, group=self.group)

    def all_to_all_single(
        self, input_: Tensor, output_split_sizes: Sizes = None, input_split_sizes: Sizes = None
    ) -> Tensor:
        return uc.all_to_all(
            input_, send_sizes=input_split_sizes, recv_sizes=output_split_sizes, group=self.group
        )

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        length, ranks, is_root = input_.size(dim), range(self.group.size), self.group.rank == dst
        gathered = uc.all_to_all(
            input_,
            split_dim=dim,
            concat_dim=dim,
            send_sizes=[length * (rank == dst) for rank in ranks],
            recv_sizes=[length * is_root for _ in ranks],
            group=self.group,
        )
        return gathered if is_root else None

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        return uc.broadcast(tensor, src=src, out=tensor, group=self.group)

    def send(self, tensor: Tensor, dst: int | None = None) -> None:
        uc.send(tensor, self._neighbour(1) if dst is None else dst, group=self.group)

    def recv(self, size: Sequence[int], dtype: Any, src: int | None = None) -> Tensor:
        tensor = torch.empty(size, dtype=dtype, device=self.device)
        return uc.recv(tensor, self._neighbour(-1) if src is None else src, group=self.group)

    def _neighbour(self, step: int) -> int:
        return (self.group.rank + step) % self.group.size
