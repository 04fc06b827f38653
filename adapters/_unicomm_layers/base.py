"""What every layer has: a group, a framework's toolkit, and seeds that the ranks agree on."""

from __future__ import annotations

import contextlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar

import unicomm as uc
from unicomm.plugin import Tensor

#: From tensors to as many tensors.
Step = Callable[..., tuple[Tensor, ...]]


class Toolkit(ABC):
    """The few things that the frameworks spell differently."""

    #: For `concat`, `randint`, `nn.Linear` and `nn.functional`.
    namespace: ModuleType
    #: The dim of a Linear's weight that counts its outputs.
    out_dim: int

    @abstractmethod
    def new_parameter(self, shape: Sequence[int], device: Any, dtype: Any) -> Tensor:
        """An uninitialised parameter."""

    @abstractmethod
    def copy_parameter(self, parameter: Tensor, index: tuple[slice, ...]) -> Tensor:
        """A contiguous copy of part of a parameter, frozen if that is."""

    @abstractmethod
    def fill_uniform(self, parameter: Tensor, bound: float) -> None: ...

    @abstractmethod
    def generators(self, like: Tensor) -> list[Any]:
        """The default generators of the CPU and of the tensor's device; none if it has no data."""

    @abstractmethod
    def bare_linear(self, weight: Tensor) -> Any:
        """A Linear around this parameter, with no bias."""

    @abstractmethod
    def module_dict(self, modules: dict[str, Any]) -> Any: ...

    @abstractmethod
    def with_backward(self, forward: Step, backward: Step, *inputs: Tensor) -> Sequence[Tensor]:
        """`forward(*inputs)`, whose gradients are `backward(*grads)`, and the reverse."""

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: Any) -> Tensor: ...

    def autocast(self, *operands: Tensor | None) -> Sequence[Tensor | None]:
        """The casts of mixed precision, if the fused matmuls do not make them."""
        return operands

    def call(self, function: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
        """`function(x, *args)`, which treats each token alone, where `x` may have none."""
        return function(x, *args)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.call(self.namespace.nn.functional.linear, x, weight, bias)


class Layer:
    """Comes before the framework's module class among a layer's bases."""

    _kit: ClassVar[Toolkit]
    group: uc.Group
    sequence_parallel: bool
    training: bool

    def _join(self, group: Any, sequence_parallel: bool) -> None:
        super().__init__()
        self.group = uc.init() if group is None else uc.adopt(group)
        self.sequence_parallel = bool(sequence_parallel)

    def _message(self, problem: str) -> str:
        return f"{type(self).__name__}: {problem}"

    def _count(self, name: str, value: Any) -> int:
        try:
            count = operator.index(value)
        except TypeError:
            raise TypeError(self._message(f"{name} must be an integer, not {value!r}")) from None
        if count < 1:
            raise ValueError(self._message(f"{name} must be at least 1, not {count}"))
        return count

    def _share(self, name: str, total: int) -> slice:
        """This rank's part of `total` things."""
        share, rest = divmod(total, self.group.size)
        if rest:
            problem = f"{name}={total} is not divisible by the {self.group.size} ranks"
            raise ValueError(self._message(problem))
        return slice(self.group.rank * share, (self.group.rank + 1) * share)

    def _linear_sizes(self, name: str, linear: Any) -> tuple[int, int]:
        """The in and out features of a Linear. A subclass with its own forward is none."""
        plain, out_dim = self._kit.namespace.nn.Linear, self._kit.out_dim
        if getattr(type(linear), "forward", None) is not plain.forward:
            wanted = f"{self._kit.namespace.__name__}.nn.Linear"
            found = f"{type(linear).__module__}.{type(linear).__name__}"
            raise TypeError(self._message(f"{name} must be a {wanted}, not a {found}"))
        return linear.weight.shape[1 - out_dim], linear.weight.shape[out_dim]

    def _new_weight(self, inputs: int, outputs: int, device: Any, dtype: Any) -> Tensor:
        shape = [inputs, outputs] if self._kit.out_dim else [outputs, inputs]
        return self._kit.new_parameter(shape, device, dtype)

    def _require_features(self, x: Tensor, features: int) -> None:
        if not x.ndim or x.shape[-1] != features:
            raise ValueError(self._message(f"x must be [..., {features}], not {list(x.shape)}"))

    def _agree_on_seed(self, like: Tensor) -> int:
        """Rank 0's draw. All ranks draw, so that generators that were in step stay so."""
        if not self._kit.generators(like):
            return 0
        draw = self._kit.namespace.randint(0, 2**30, [1]).to(like.device)
        return int(uc.broadcast(draw, group=self.group).item())

    @contextlib.contextmanager
    def _seeded(self, like: Tensor, seed: int) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            for generator in self._kit.generators(like):
                restore.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            yield

    def _describe(self, *names: str) -> str:
        names = (*names, "sequence_parallel", "group")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
