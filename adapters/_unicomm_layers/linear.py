"""Linear layers whose weight is divided among the ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import unicomm as uc
from unicomm.plugin import Tensor

from . import replicas
from .base import Layer

_L = TypeVar("_L", bound="_Linear")


class _Linear(Layer):
    #: Whether the ranks divide the outputs, and so the bias, rather than the inputs.
    _divides_outputs: ClassVar[bool]

    def reset_parameters(self) -> None:
        """Collective. Draws from U(-b, b), with b = 1 / sqrt(in_features) of the whole layer."""
        seed, bound = self._agree_on_seed(self.weight), self.in_features**-0.5
        with self._seeded(self.weight, seed + 1 + self.group.rank):
            self._kit.fill_uniform(self.weight, bound)
            if self.bias is not None and self._divides_outputs:
                self._kit.fill_uniform(self.bias, bound)
        if self.bias is not None and not self._divides_outputs:
            with self._seeded(self.bias, seed):
                self._kit.fill_uniform(self.bias, bound)

    def _divide(self, in_features: int, out_features: int) -> tuple[slice, slice]:
        """Records the sizes. Returns this rank's inputs and outputs."""
        self.in_features = self._count("in_features", in_features)
        self.out_features = self._count("out_features", out_features)
        if self._divides_outputs:
            return slice(0, self.in_features), self._share("out_features", self.out_features)
        return self._share("in_features", self.in_features), slice(0, self.out_features)

    def _create(
        self, in_features: int, out_features: int, bias: bool, device: Any, dtype: Any
    ) -> None:
        inputs, outputs = (s.stop - s.start for s in self._divide(in_features, out_features))
        self.weight: Tensor = self._new_weight(inputs, outputs, device, dtype)
        self.bias: Tensor = self._kit.new_parameter([outputs], device, dtype) if bias else None
        self.reset_parameters()

    @classmethod
    def _cut_from(cls: type[_L], dense: Any, sequence_parallel: bool, group: Any) -> _L:
        self, kit = cls.__new__(cls), cls._kit
        self._join(group, sequence_parallel)
        inputs, outputs = self._divide(*self._linear_sizes("dense", dense))
        index = (inputs, outputs) if kit.out_dim else (outputs, inputs)
        self.weight = kit.copy_parameter(dense.weight, index)
        self.bias = None if dense.bias is None else kit.copy_parameter(dense.bias, (outputs,))
        self.training = dense.training
        return self

    def _fused(self, op: Callable[..., Tensor], x: Tensor, bias: Tensor | None) -> Tensor:
        x, weight, bias = self._kit.autocast(x, self.weight, bias)
        return op(x, weight, bias=bias, trans_b=self._kit.out_dim == 0, group=self.group)

    def _equal_parts(self, total: int) -> list[int]:
        return [total // self.group.size] * self.group.size


class Column(_Linear):
    _divides_outputs = True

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
        """Collective. The sizes are those of the whole layer."""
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
        self._require_features(x, self.in_features)
        if self.sequence_parallel:
            y = self._fused(uc.all_gather_matmul, x, self.bias)
        else:
            x = replicas.use_in_parts(kit, group, x)
            y = kit.linear(x, self.weight, self.bias)
        if self.gather_output:
            return replicas.join_parts(kit, group, y, -1, self._equal_parts(self.out_features))
        return y

    def extra_repr(self) -> str:
        return self._describe("in_features", "out_features", "gather_output")


class Row(_Linear):
    _divides_outputs = False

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
        """Collective. The sizes are those of the whole layer."""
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
        kit, group, sizes = self._kit, self.group, self._equal_parts(self.in_features)
        self._require_features(x, sizes[0] if self.input_is_parallel else self.in_features)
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
