"""What a framework adapter provides. It knows no backend and no op."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, TypeVar

from .compiler import Compiler, Operators
from .errors import UnsupportedError
from .memory import MemoryPool
from .network import Network
from .overlap import Streams, ThreadState
from .spec import Device, DType, Spec, Tensor
from .tensor_ops import TensorOps

T = TypeVar("T")


class GradientNode(Protocol):
    """One call of an op, as an autograd engine needs to see it."""

    name: str

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Runs the op. Returns its outputs and the tensors to save."""

    def constants(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs that have no gradient."""

    def backward(
        self, saved: Sequence[Tensor], grads: Sequence[Tensor | None], needs: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """One gradient for each input, None where `needs` is false."""


class Framework(ABC):
    """Tensor operations of one framework. A dense tensor is row-major with no gaps.

    Ops write their results through reshapes and slices of dense tensors, so those must be writable
    views. unicomm tries them on the device of the first tensor that it meets. If one is a copy or
    read-only, every call with the framework's tensors raises `UnsupportedError`, and `unicomm info`
    says why. If an operation raises instead, only the ops that need it fail.

    The abstract methods give every op. Gradients need `needs_grad` and `differentiate`, and started
    ops `streams` on a device, or `thread_state` and `alias` on CPU. A device without kernels needs
    `tensor_ops`. The other members add speed, profiler ranges, tracers and a compiler.
    """

    name: str
    tensor_type: type
    #: For gradients: NumPy's `exp`, `where`, `sum`, `amax`, `stack`, `full_like`, `real` and
    #: `imag`, `broadcast_to` for FP8's scales, and `complex(real, imag)`.
    namespace: ModuleType
    #: The shared library that runs its CPU ops, if it does so on OpenMP threads. unicomm's CPU
    #: kernels then use the same threads.
    openmp_library: str | None = None
    #: A dict, and the key at which it holds True while the profiler is on. Every call reads it.
    profiler_flag: tuple[dict[str, Any], str] = ({"on": False}, "on")
    #: Quick functions, each with the very object that it returns while `intercept` would leave
    #: plain tensors alone. A repeated call asks these in its place.
    idle_probes: tuple[tuple[Callable[[], object], object], ...] = ()

    @abstractmethod
    def spec(self, tensor: Tensor) -> Spec:
        """Raises TypeError for a tensor that is not plain strided memory."""

    def key(self, tensor: Tensor) -> tuple[Any, ...]:
        """Equal only for tensors of one type and spec. Every call pays for it."""
        return type(tensor), self.spec(tensor)

    def _split_rows(self, tensor: Tensor, key: Any) -> tuple[tuple[int, ...], Hashable]:
        """The shape's first length, if any, and what else `key`, the tensor's, stands for."""
        shape, *rest = self.spec(tensor)
        return shape[:1], (type(tensor), len(shape), shape[1:], *rest)

    def device(self, tensor: Tensor) -> Device:
        """It may raise TypeError, as `spec` does."""
        return self.spec(tensor).device

    @abstractmethod
    def dtype_name(self, dtype: object) -> str | None:
        """The NumPy name of one of this framework's dtypes; None for anything else."""

    @abstractmethod
    def pointer(self, tensor: Tensor) -> int:
        """The address of the first element."""

    @abstractmethod
    def strides(self, tensor: Tensor) -> Sequence[int]:
        """In bytes."""

    @abstractmethod
    def is_dense(self, tensor: Tensor) -> bool:
        """Whether it is row-major with no gaps."""

    def is_writable(self, tensor: Tensor) -> bool:
        """Must follow from `key`."""
        return True

    @abstractmethod
    def empty(self, spec: Spec) -> Tensor:
        """A new dense tensor, uninitialised."""

    def allocator(self, spec: Spec) -> Callable[[], Tensor]:
        """`empty` for one spec, with as much as possible worked out in advance."""
        return functools.partial(self.empty, spec)

    def allocator_of_rows(self, spec: Spec) -> Callable[[int], Tensor]:
        """The same for any length along dim 0."""
        return lambda rows: self.empty(spec.resized(0, rows))

    @abstractmethod
    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copies between tensors of one spec and any strides, keeping every bit."""

    def dense(self, tensor: Tensor) -> Tensor:
        """The tensor itself if it is dense, else a dense copy."""
        if self.is_dense(tensor):
            return tensor
        copy = self.empty(self.spec(tensor))
        self.copy(copy, tensor)
        return copy

    def alias(self, tensor: Tensor) -> Tensor:
        """Another object for an unchecked input of a started op, with its memory and gradient.

        The op then sees nothing of a new shape or new data that the caller gives its own.
        """
        return tensor

    def join_columns(self, matrix: Tensor, blocks: Sequence[Tensor]) -> None:
        """Fills a dense matrix from dense ones, side by side."""
        first = 0
        for block in blocks:
            self.copy(matrix[:, first : first + block.shape[1]], block)
            first += block.shape[1]

    def _stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Joins a user's tensors of one spec along a new dim 0, with their dtype and gradients."""
        return self.namespace.stack([*tensors])

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A view, if the tensor is dense."""
        return tensor.reshape(shape)

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        """The tensor itself if it has that type."""

    @abstractmethod
    def zeros(self, spec: Spec) -> Tensor:
        """A new dense tensor of zeros."""

    @abstractmethod
    def from_ints(self, values: Sequence[int], device: Device) -> Tensor:
        """An int64 vector. `tolist()` brings one back."""

    @abstractmethod
    def transpose(self, matrix: Tensor) -> Tensor:
        """A view if possible. It is only read."""

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        """Writes `a @ b + bias` to the dense `out`, which may have another float type."""

    def add_product(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        """`out += a @ b`, all of one float type."""
        product = self.empty(self.spec(out))
        self.matmul(a, b, product)
        self.add_to(out, product)

    def matmul_dequantized(
        self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None
    ) -> None:
        """`matmul` of two dequantised float32 operands. It may keep only 22 bits of each value."""
        self.matmul(a, b, out, bias)

    def fp8_gemm(self, b: Spec) -> Callable[..., None] | None:
        """A GEMM that takes FP8 as it is, if there is one for the data `b` of `[N, K]`.

        `gemm(a, a_scales, b, b_scales, out)` writes `a @ b.T` to a dense bfloat16 `out`.
        The operands are matrices of any strides, and `a` has any number of rows above 0. Scales
        are for blocks of 128. With `gemm.takes_tiles`, those of `b` may be for tiles instead.
        """
        return None

    def grouped_gemm(self, b: Spec) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """A GEMM for G stacked matrices like `b` that does not wait for the device, if any.

        `gemm(a, b, ends)` returns a dense tensor. The int32 `ends` cut R rows into G groups, and
        may leave rows over. `[R, K]` by `[G, K, N]` gives `[R, N]`, and `[M, R]` by `[R, N]` gives
        `[G, M, N]`. What it gives for rows that are left over, or for an empty group, is ignored.
        The operands are dense or have their last two dims swapped. R is above 0.
        """
        return None

    @abstractmethod
    def add_to(self, target: Tensor, addend: Tensor) -> None:
        """`target += addend`, with broadcasting, for any two float types."""

    def stream(self, device: Device) -> int:
        """The raw handle of the current stream."""
        return 0

    def stream_is_permanent(self, device: Device) -> bool:
        """Whether the current stream lasts as long as the process. That saves an event a call."""
        return False

    def streams(self, device: Device) -> Streams | None:
        """For ops that are started on the device. With None they run on the current stream."""
        return None

    def thread_state(self, inputs: Sequence[Tensor]) -> ThreadState:
        """This thread's modes, such as grad mode, for a CPU op that another thread may run.

        By default the op has the modes of whichever thread runs it.
        """
        return ThreadState()

    def memory_pool(self, device: Device) -> MemoryPool | None:
        """A new pool for the tensors that peers map. With None, eager MoE rows are staged."""
        return None

    def wrap(self, memory: Any, spec: Spec) -> Tensor:
        """A tensor over a DLPack vector of `spec.nbytes` bytes."""
        raise NotImplementedError(f"{self.name} cannot wrap device memory")

    def autocast(self, operands: Sequence[Any]) -> Sequence[Any]:
        """A matmul's unchecked operands, cast as automatic mixed precision would cast them."""
        return operands

    def mark_written(self, tensor: Tensor) -> None:  # noqa: B027
        """Tells autograd that the tensor's memory has changed behind its back."""

    def begin_span(self, name: str) -> Callable[[], object]:
        """Starts a named range in the profiler, and returns the function that ends it."""
        return lambda: None

    def needs_grad(self, tensors: Sequence[Tensor]) -> bool:
        """Whether autograd would record a call on these. If so, it goes through `differentiate`."""
        return False

    def differentiate(self, node: GradientNode, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Runs `node.forward` and records the node in the autograd graph."""
        raise NotImplementedError(f"{self.name} has no autograd")

    def tensor_ops(self, device: Device) -> TensorOps:
        """For a device without kernels. `namespace` needs `sqrt`, `erf`, `minimum`, `maximum`."""
        raise UnsupportedError(
            f"the local steps on {device.type} tensors need a plugin's kernels or the framework's "
            f"own operations, and the {self.name} adapter has no tensor_ops"
        )

    def intercept(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Operators | None]:
        """A call's unchecked operands, ready for use, and `Operators` if a tool is watching it.

        Raises UnsupportedError if a tool would miss the call, or a part of a tensor be lost.
        """
        return tensors, None

    def unwatched(self, call: Callable[[], T]) -> T:
        """Makes the call out of the sight of dispatch modes and tracers."""
        return call()

    def compiler(self) -> Compiler:
        """Asked for when the framework's compiler first traces an op."""
        raise UnsupportedError(f"the {self.name} adapter has no compiler")


@dataclass(frozen=True)
class FrameworkLoader:
    """Offers a framework without importing it. `load` runs once the user has imported `module`."""

    module: str
    load: Callable[[], Framework]


@dataclass(frozen=True)
class NativeGroup:
    """Another library's process group, as `adopt` needs to see it."""

    #: Objects with the same owner share one unicomm group.
    owner: object
    rank: int
    size: int
    #: Collective: every rank's bytes, which have one length, joined in rank order.
    all_gather: Callable[[bytes], bytes]
    #: Collective: the means to reach its ranks, by their numbers here, if they span hosts.
    network: Callable[[], Network] | None = None
    #: Its own timeout in seconds, if it has one.
    timeout: float | None = None
    #: Has a function called when the group is destroyed, without keeping the group alive.
    on_destroy: Callable[[Callable[[], None]], None] | None = None
    #: This process's number among all of the library's, for `CommError.job_ranks`.
    job_rank: int | None = None
    #: If it only pretends to have other ranks, for a dry run: each one's number in the job.
    pretended_ranks: Sequence[int] | None = None
    #: The `Group` that makes its calls, if its backend is unicomm.
    carrier: Any = None
