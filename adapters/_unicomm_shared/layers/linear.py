"""Linear layers whose weight is divided among the ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import unicomm as uc
from unicomm.plugin import Tensor

from . import replicas, ties
from .base import Sliced
from .shares import Cut

_L = TypeVar("_L", bound="_Linear")


class _Linear(Sliced):
    bias: Tensor

    def reset_parameters(self) -> None:
        """Collective. Draws from U(-b, b), with b = 1 / sqrt(in_features) of the whole layer."""
        fill = functools.partial(self._kit.fill_uniform, bound=self.in_features**-0.5)
        self._draw(self, self._agree_on_seed(self.weight), fill)
        self._vouch()

    def _divide(self, in_features: int, out_features: int) -> tuple[int, int]:
        """Records the sizes. Returns how many inputs and outputs this rank has."""
        self.in_features = self._count("in_features", in_features)
        self.out_features = self._count("out_features", out_features)
        if self._torch_axis == 0:
            self._divide_weight("out_features", self.out_features, self._kit.out_dim)
            return self.in_features, self._sizes()[self.group.rank]
        self._divide_weight("in_features", self.in_features, 1 - self._kit.out_dim)
        return self._sizes()[self.group.rank], self.out_features

    def _create(
        self, in_features: int, out_features: int, bias: bool, device: Any, dtype: Any
    ) -> None:
        inputs, outputs = self._divide(in_features, out_features)
        self.weight = self._new_weight(inputs, outputs, device, dtype)
        self.bias = self._kit.new_parameter([outputs], device, dtype) if bias else None
        self.reset_parameters()
        self._kit.announce(self)

    @classmethod
    def _cut_from(cls: type[_L], dense: Any, sequence_parallel: bool, group: Any) -> _L:
        self, kit = cls.__new__(cls), cls._kit
        self._join(group, sequence_parallel)
        self._divide(*self._linear_sizes("dense", dense))
        self.weight, self.bias = (ties.part_of(self, dense, name) for name in ("weight", "bias"))
        self.training = dense.training
        self._vouch()
        kit.announce(self)
        return self

    def _fused(self, op: Callable[..., Tensor], x: Tensor, bias: Tensor | None) -> Tensor:
        kit = self._kit
        x, weight, bias = kit.autocast(x, kit.local(self.weight), kit.local(bias))
        return op(x, weight, bias=bias, trans_b=not self._is_transposed, group=self.group)


class Column(_Linear):
    _torch_axis = 0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sequence_parallel: bool = False,
        gather_output: bool = False,
        group: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        """Collective. The sizes are those of the whole layer.

        It takes `[..., in]` to `[..., out/W]`, or with `gather_output` to all `out` features. With
        `sequence_parallel` it takes `[S/W, ..., in]` to `[S, ..., out/W]`, by `all_gather_matmul`.
        """
        self._join(group, sequence_parallel)
        self.gather_output = gather_output
        self._create(in_features, out_features, bias, device, dtype)

    @classmethod
    def from_dense(
        cls,
        dense: Any,
        *,
        sequence_parallel: bool = False,
        gather_output: bool = False,
        group: Any = None,
    ) -> Column:
        """Copies this rank's outputs from a Linear that all ranks hold alike."""
        self = cls._cut_from(dense, sequence_parallel, group)
        self.gather_output = gather_output
        return self

    def forward(self, x: Tensor) -> Tensor:
        kit, group = self._kit, self.group
        kit.verify(self)
        self._require_features(x, self.in_features)
        if self.sequence_parallel:
            y = self._fused(uc.all_gather_matmul, x, self.bias)
        else:
            x = replicas.use_in_parts(kit, group, x)
            # In Paddle, a weight that is shared with an embedding keeps the embedding's layout.
            weight = self.weight if self._cut.axis == kit.out_dim else self.weight.T
            y = kit.linear(x, weight, self.bias)
        if self.gather_output:
            return replicas.join_parts(kit, group, y, -1, self._sizes())
        return y

    def extra_repr(self) -> str:
        return self._describe("in_features", "out_features", "gather_output")

    def _cuts(self) -> dict[str, Cut]:
        return {"weight": self._cut, "bias": self._cut._replace(axis=0)}


class Row(_Linear):
    _torch_axis = 1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sequence_parallel: bool = False,
        input_is_parallel: bool = True,
        group: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        """Collective. The sizes are those of the whole layer. Every rank holds the whole bias.

        It takes `[..., in/W]`, or without `input_is_parallel` all `in` features, to `[..., out]`,
        by `all_reduce`. With `sequence_parallel` it takes `[S, ..., in/W]` to `[S/W, ..., out]`, by
        `matmul_reduce_scatter`, and W must divide S.
        """
        self._join(group, sequence_parallel)
        self.input_is_parallel = input_is_parallel
        self._create(in_features, out_features, bias, device, dtype)

    @classmethod
    def from_dense(
        cls,
        dense: Any,
        *,
        sequence_parallel: bool = False,
        input_is_parallel: bool = True,
        group: Any = None,
    ) -> Row:
        """Copies this rank's inputs from a Linear that all ranks hold alike."""
        self = cls._cut_from(dense, sequence_parallel, group)
        self.input_is_parallel = input_is_parallel
        return self

    def forward(self, x: Tensor) -> Tensor:
        kit, group, sizes = self._kit, self.group, self._sizes()
        kit.verify(self)
        self._require_features(x, sizes[group.rank] if self.input_is_parallel else self.in_features)
        if not self.input_is_parallel:
            x = replicas.take_part(kit, group, x, -1, sizes)
        if self.sequence_parallel:
            x, bias = replicas.apply_to_parts(kit, group, x, self.bias)
            return self._fused(uc.matmul_reduce_scatter, x, bias)
        y = replicas.sum_parts(kit, group, kit.linear(x, self.weight))
        # Under autocast the bias is wider than y, and would widen the result.
        return y if self.bias is None else y + kit.cast(self.bias, y.dtype)

    def extra_repr(self) -> str:
        return self._describe("in_features", "out_features", "input_is_parallel")
