"""What a backend provides. It knows no framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from .errors import CommError
from .framework import Framework
from .kernels import Kernels
from .spec import Device, Spec

if TYPE_CHECKING:
    from .._planning.planner import Planner
    from .._transport.peers import Peers

#: Takes the dense input tensors and the output tensors to fill. An op whose output shapes depend
#: on data gets an empty list to append them to. So may a runner with `allocates_outputs = True`.
Runner = Callable[[Sequence[Any], list[Any]], None]

#: In `Implementation.understands`: every value of an option, such as one that is a number.
ANY: Any = ...


class PointerRunner:
    """A runner that needs only addresses: `function` gets the inputs', then the outputs'.

    Repeated calls of such a runner skip unicomm's Python code.
    """

    #: A step that moves MoE rows may set this, and is then built once for all row counts. It gets
    #: this rank's tokens and rows, and then the addresses.
    any_rows: Callable[..., None] | None = None
    #: It may also place its outputs where its peers reach them. This gets, for each output, a
    #: function that allocates it with a length along dim 0, and that length.
    allocate_outputs: Callable[[Sequence[Any], Sequence[int]], list[Any]] | None = None

    def __init__(self, framework: Framework, function: Callable[..., None]) -> None:
        self._pointer, self.function = framework.pointer, function

    def __call__(self, inputs: Sequence[Any], outputs: list[Any]) -> None:
        self.function(*map(self._pointer, inputs), *map(self._pointer, outputs))


class Region(NamedTuple):
    """`rows` runs of `row_bytes` bytes, `pitch` bytes apart, from `offset` bytes into a tensor."""

    offset: int
    rows: int
    row_bytes: int
    pitch: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


class Route(NamedTuple):
    """One tensor's part in an exchange: `send[p]` goes to rank p, whose bytes fill `recv[p]`."""

    source: int
    target: int
    send: tuple[Region, ...]
    recv: tuple[Region, ...]
    #: An input that holds int32 row numbers. With it, row i of a `send` region is the source's row
    #: `picks[offset + i]`. A negative number sends a row of unspecified bytes.
    picks: int | None = None


@dataclass
class Call:
    """A checked call, or a step of one, without its data. Implementations are built from it.

    `params` holds every parameter that docs/reference/steps.md lists for the step. `rank` and
    `size` count within the connection, which may be among only some ranks of the group.
    """

    op: str
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    params: Mapping[str, Any]
    framework: Framework
    device: Device
    rank: int
    size: int
    deterministic: bool
    _planner: Planner = field(repr=False)
    #: The label of the implementation that is looking at it or building it, which errors name.
    _builder: str | None = field(default=None, repr=False, compare=False)

    @cached_property
    def kernels(self) -> Kernels:
        """The local steps on the call's device."""
        return self._planner.kernels(self)

    def portable(self) -> Runner:
        """The op's form in terms of other ops, for an implementation to build on."""
        return self._planner.portable(self)

    def step(
        self, op: str, inputs: Sequence[Spec], outputs: Sequence[Spec], /, **params: Any
    ) -> Runner:
        """The best runner for a part of this call. Every rank must ask for the same steps.

        A parameter that is left out gets its default. A bad one raises ValueError or TypeError.
        """
        return self._planner.step_runner(self, op, inputs, outputs, params)

    def has_step(
        self, op: str, inputs: Sequence[Spec], outputs: Sequence[Spec], /, **params: Any
    ) -> bool:
        """Whether a backend has its own form of a step. Collective, like `step`."""
        planner = self._planner
        return planner.has_backend_for(planner.step_call(self, op, inputs, outputs, params))

    def on_host(self) -> Call | None:
        """The call among this host's ranks alone, to ask for steps of a call that spans hosts.

        None, on all ranks alike, if no backend connects those on the call's device.
        """
        planner = self._planner.on_host
        if planner is None or not planner.reaches(self.device):
            return None
        return replace(self, rank=planner.peers.rank, size=planner.peers.size, _planner=planner)

    @property
    def hosts(self) -> Sequence[int]:
        """By rank: the first rank on its host."""
        return self._planner.peers.hosts


class Connection:
    """A backend's resources for one group on one device. Each `Implementation.build` gets it.

    If work goes on after a runner returns, set `asynchronous`, and implement `synchronize`, `fault`
    and `abort`.
    """

    #: Work continues after a runner returns, so a background thread must watch for failures.
    asynchronous = False

    def defers_call(self, call: Call) -> str | None:
        """Why it leaves a call to another backend, for a reason that only connecting has shown.

        The topology is such a reason. All ranks must give the same answer. Like
        `Implementation.defers` it is about speed, so it counts only if another backend can carry
        the bytes.
        """
        return None

    def defers_implementation(self, name: str, call: Call) -> str | None:
        """`Implementation.defers` for the one of that name, with what connecting has shown."""
        return None

    def register_graphs(self) -> None:
        """Collective, as `Group.capturing` ends: the time to map the tensors noted inside it."""

    def shared_memory(self) -> AbstractContextManager[object]:
        """Inside it, the framework may allocate where the peers can read. Not collective."""
        return nullcontext()

    def copy_waits(self, address: int, stream: int) -> bool:
        """Queues a copy of the int64 counters of `Peers.count_waits`, if the device keeps them."""
        return False

    def synchronize(self) -> None:
        """Waits for queued work."""

    def fault(self) -> CommError | None:
        """An error that queued work has met. Called from any thread; must not block.

        Return it at once, or failed work passes for done. If it names no rank, the group first
        looks for a lost one to name.
        """
        return None

    def abort(self) -> None:
        """Ends queued work after the group has failed. Called from any thread, once."""

    def close(self) -> None:
        """Frees the resources."""


class Backend(ABC):
    """A way to move bytes between the ranks of a group. Offer it from `unicomm_backends`.

    Set `name` and `device_type`, and implement `connect`. With an `Implementation` of each of
    `exchange_bytes`, `send` and `recv`, the backend gets every op and gradient.
    """

    #: What `UNICOMM_BACKENDS` and an `Implementation` call it.
    name: str
    #: The `Device.type` of the tensors that it moves.
    device_type: str

    def unavailable(self) -> str | None:
        """Why this process cannot use the backend, if it cannot."""
        return None

    def describe_hardware(self) -> dict[str, str]:
        """What `unicomm info` shows about the hardware, where the backend is available."""
        return {}

    def unfit(self, peers: Peers) -> str | None:
        """Why it cannot serve these ranks, if it cannot. Not collective, but all must agree."""
        return None

    @abstractmethod
    def connect(self, peers: Peers, device: Device) -> Connection:
        """Collective. To decline, raise UnsupportedError on every rank, as `Peers.agree` does."""


def _accept(call: Call) -> None:
    return None


@dataclass(frozen=True)
class Implementation:
    """One way to run an op on a backend. Of those that accept a call, the highest priority runs.

    `build(call, connection)` runs once for each kind of call, and returns a `Runner`. The built-in
    priorities are 10 for `gloo` and `mpi`, 50 for `nccl`, and about 100 for the rest.

    It is asked only about calls whose options have their defaults, or values in `understands`.
    `declines` and `defers` may use only facts that all ranks share, or ranks would choose
    differently. If you add in another order than the ranks', decline a float sum when
    `call.deterministic` is set.
    """

    op: str
    backend: str
    name: str
    build: Callable[[Call, Any], Runner]
    #: Why it cannot run the call, or None. It may use only facts that all ranks share.
    declines: Callable[[Call], str | None] = _accept
    priority: int = 0
    #: Why it leaves a call that it could run to lower priorities, or None. Unlike `declines`, this
    #: is a guess about speed, which `unicomm tune` overrules. It too may use only shared facts.
    defers: Callable[[Call], str | None] = _accept
    #: By option: the values that it takes besides the default, or `ANY`. For example,
    #: `{"op": ["max", "min"]}`. docs/reference/steps.md lists each step's options.
    understands: Mapping[str, Collection[Any]] = field(default_factory=dict, hash=False)

    @property
    def label(self) -> str:
        """Its name in `unicomm.explain`, the log and the tuning file."""
        return f"{self.backend}.{self.name}"
