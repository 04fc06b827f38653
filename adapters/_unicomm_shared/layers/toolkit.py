"""What the layers need from a framework."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from unicomm.plugin import Tensor

from . import parts

if TYPE_CHECKING:
    from .base import Layer
    from .wrappers import Wrapper

Array = NDArray[Any]
#: From tensors to as many tensors.
Step = Callable[..., tuple[Tensor, ...]]


class Toolkit(ABC):
    """The few things that the frameworks spell differently."""

    #: For `nn`, and for functions that both have, such as `concat` and `where`.
    namespace: ModuleType
    #: The base class of its modules.
    module_type: type
    #: The dim of a Linear's weight that counts its outputs.
    out_dim: int

    def __init__(self) -> None:
        self.layers: weakref.WeakSet[Layer] = weakref.WeakSet()

    # Making layers

    @abstractmethod
    def new_parameter(self, shape: Sequence[int], device: Any, dtype: Any) -> Tensor:
        """An uninitialised parameter."""

    @abstractmethod
    def copy_parameter(self, parameter: Tensor, index: tuple[slice, ...]) -> Tensor:
        """A contiguous copy of part of a parameter, frozen if that is."""

    @abstractmethod
    def fill_uniform(self, parameter: Tensor, bound: float) -> None: ...

    @abstractmethod
    def fill_normal(self, parameter: Tensor) -> None: ...

    def draw_as_configured(self, shape: Sequence[int], is_bias: bool) -> Array | None:
        """Values from the initialiser that the program has set for all layers, if it has."""
        return None

    def eagerly(self) -> AbstractContextManager[Any]:
        """Within it a new module draws its parameters at once."""
        return nullcontext()

    @abstractmethod
    def generators(self, like: Tensor) -> list[Any]:
        """The default generators of the CPU and of the tensor's device; none if it has no data."""

    @abstractmethod
    def bare_linear(self, weight: Tensor) -> Any:
        """A Linear around this parameter, with no bias."""

    @abstractmethod
    def module_dict(self, modules: dict[str, Any]) -> Any: ...

    @abstractmethod
    def has_forward_hooks(self, module: Any) -> bool: ...

    def announce(self, layer: Layer) -> None:
        """Tells the framework's tools of a new layer."""
        self.layers.add(layer)
        layer._mark()

    # Divided parameters

    @abstractmethod
    def mark(self, layer: Layer) -> None:
        """Gives each of the layer's `_parts` its mark."""

    @abstractmethod
    def local(self, tensor: Tensor | None) -> Tensor:
        """For a layer's forward pass: the tensor in a form that the framework computes with."""

    @abstractmethod
    def is_own_part(self, parameter: Tensor) -> bool:
        """Whether it is marked, and no wrapper has divided it again."""

    @abstractmethod
    def gradient(self, parameter: Tensor) -> Tensor | None: ...

    @abstractmethod
    def new_gradient(self, parameter: Tensor) -> Tensor:
        """Gives it one of zeros, in the place and the dtype that a backward pass would."""

    @abstractmethod
    def after_gradient(self, parameter: Tensor, callback: Callable[[], None]) -> None:
        """Calls back whenever a pass has added to its gradient, also if it is frozen for now."""

    @abstractmethod
    def after_backward(self, callback: Callable[[], None]) -> None:
        """Calls back at the end of the running backward pass, and not of one nested in it."""

    @abstractmethod
    def wrappers(self, module: Any) -> Iterable[Wrapper]:
        """The data-parallel wrappers that this module is, or that were applied to it."""

    def wrapped_around(self, module: Any) -> Iterable[Any]:
        """The modules with wrappers that hold this one. A program may call it past them."""
        return ()

    @abstractmethod
    def gather(self, values: list[int], native: Any) -> list[list[int]]:
        """Collective. The values of each rank in one of the framework's groups."""

    # Running the layers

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

    def call_expert(self, expert: Any, rows: Tensor) -> Tensor:
        with parts.locally():
            return self.call(expert, rows)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.call(self.namespace.nn.functional.linear, x, weight, bias)

    def embedding(self, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        return self.namespace.nn.functional.embedding(ids, weight, padding_idx=padding_idx)

    @abstractmethod
    def split(self, rows: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        """Runs of rows that share no memory, so that each may be changed in place."""

    def shape_result(self, y: Tensor, shape: Sequence[int]) -> Tensor:
        """A layer's new tensor, which no backward pass reads, for the model to change in place."""
        return y.reshape(shape)

    @abstractmethod
    def is_free_to_read(self, tensor: Tensor) -> bool:
        """Whether Python can see its values with no wait for a device, and no graph break."""

    @abstractmethod
    def verify(self, layer: Layer) -> None:
        """Calls the layer's `_verify`, out of sight of compilers and recorders."""

    # Whole models

    @abstractmethod
    def modules(self, module: Any) -> Iterable[Any]:
        """It and all below it."""

    @abstractmethod
    def children(self, module: Any) -> dict[str, Any]:
        """By the prefix of their keys: a name and a dot, or nothing for what a wrapper holds."""

    @abstractmethod
    def own_tensors(self, module: Any) -> dict[str, Tensor]:
        """The parameters and stored buffers that are not a child's."""

    @abstractmethod
    def has_values(self, tensor: Tensor) -> bool:
        """Whether it is a plain tensor with data."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> Array:
        """A copy. It is collective for the framework's own distributed tensors."""

    @abstractmethod
    def from_numpy(self, array: Array, like: Tensor) -> Tensor:
        """A copy on the device of `like`."""

    @abstractmethod
    def assign(self, tensor: Tensor, array: Array) -> None:
        """Overwrites the tensor, which keeps its dtype."""

    def gradient_to_clip(self, parameter: Tensor) -> Tensor | None:
        return self.gradient(parameter)

    @abstractmethod
    def sum_of_squares(self, grads: Sequence[Tensor], dtype: Any) -> Tensor:
        """Of at least one gradient."""

    @abstractmethod
    def scale(self, grad: Tensor, factor: Tensor) -> None:
        """In place."""
