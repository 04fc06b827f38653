"""What all kinds of buffer share: their group, the checks of arguments, and moving rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import unicomm as uc
from unicomm.plugin import DType, Framework, Spec, Tensor, framework_of, refuse, reraise_interrupt

from .events import Event, EventOverlap, streams_of
from .scheduling import Schedule, Scheduler, scheduler_of

INT32, INT64, FLOAT32 = DType("int32", 4), DType("int64", 8), DType("float32", 4)


class Handle:
    """Stands for the ops' handle, which on CPU comes only when an asynchronous call has run."""

    _routes: Any = None

    def __init__(self, scheduler: Scheduler, ids: Spec) -> None:
        self._scheduler, self._ids = scheduler, ids


H = TypeVar("H", bound=Handle)


class Routed(NamedTuple):
    """A dispatch of no rows."""

    ids: Tensor
    weights: Tensor
    counts: Tensor
    host_counts: list[int]


class BaseBuffer(ABC):
    _overlap: ClassVar[type[EventOverlap]] = EventOverlap

    def __init__(self, group: Any, timeout: float | None = None) -> None:
        """With a `timeout` it gets a group of its own, so that other calls keep theirs."""
        self.group, self._group = group, uc.adopt(group)
        self._owns_group = timeout is not None
        if self._owns_group:
            self._group = uc.adopt(self._group.split(0), timeout=timeout)
        self._open_scheduler: Scheduler | None = scheduler_of(self._group)

    def destroy(self) -> None:
        """Waits for the buffer's work. A group that others may share stays open."""
        scheduler, self._open_scheduler = self._open_scheduler, None
        try:
            if scheduler:
                scheduler.group.check()
        except uc.CommError as error:  # the group has closed or failed, so nothing is under way
            reraise_interrupt(error)
        if self._owns_group:
            self._group.close()

    def get_comm_stream(self) -> Any:
        if (streams := streams_of(probe := self._probe())) is None:
            raise uc.UnsupportedError("get_comm_stream: the current device has no streams")
        return self._scheduler.stream(streams, probe)

    @staticmethod
    @abstractmethod
    def _probe() -> Tensor:
        """A tensor of no elements on the current device."""

    @staticmethod
    def _version(tensor: Tensor) -> int | None:
        """It changes when the tensor is written to, if the framework keeps count."""
        return None

    @property
    def _scheduler(self) -> Scheduler:
        if self._open_scheduler is None:
            raise RuntimeError("the buffer has been destroyed")
        return self._open_scheduler

    # Checks. What the ops check themselves is left to them.

    def _refuse(self, op: str, message: str) -> NoReturn:
        refuse(self._group, op, message)

    def _refuse_unsupported(self, op: str, **given: Any) -> None:
        for name, value in given.items():
            if value is not None and value is not False:
                self._refuse(op, f"unicomm does not support {name}")

    def _describe(self, op: str, name: str, tensor: Any, dims: int = 0) -> tuple[Framework, Spec]:
        if (framework := framework_of(tensor)) is None:
            self._refuse(op, f"{name} must be a tensor, not {type(tensor).__name__}")
        try:
            spec = framework.spec(tensor)
        except TypeError as error:  # such as a fake or a sparse tensor
            reraise_interrupt(error)
            self._refuse(op, f"{name} {error}")
        if dims and len(spec.shape) != dims:
            self._refuse(op, f"{name} is {spec}, but must have {dims} dimensions")
        return framework, spec

    def _payloads(self, op: str, x: Any) -> tuple[Sequence[Tensor], list[Spec]]:
        """The tokens, and their scales if `x` is a pair."""
        tensors = x if isinstance(x, tuple) else (x,)
        if isinstance(x, tuple) and len(x) != 2:
            self._refuse(op, f"x must be a tensor, or one with its scales, not a tuple of {len(x)}")
        return tensors, [self._describe(op, "x", tensor)[1] for tensor in tensors]

    def _own_handle(self, op: str, handle: Any, kind: type[H]) -> H:
        if not isinstance(handle, kind):
            self._refuse(op, f"handle must be a {kind.__name__}, not a {type(handle).__name__}")
        if handle._scheduler is not self._scheduler:
            self._refuse(op, "handle is from a buffer of another group")
        return handle

    def _schedule(self, op: str, after: Any, is_async: bool, num_sms: int | None) -> Schedule:
        event = after.event if isinstance(after, EventOverlap) else after
        if not isinstance(event, Event | None):
            self._refuse(op, f"previous_event must be an event of this module, not {after!r}")
        if num_sms is not None and num_sms < 1:
            self._refuse(op, f"num_sms must be 1 or more, not {num_sms}")
        return Schedule(event, bool(is_async), num_sms)

    def _require_count(self, op: str, name: str, value: Any, least: int = 1) -> None:
        if not hasattr(value, "__index__") or value < least:
            self._refuse(op, f"{name} must be an integer of {least} or more, not {value!r}")

    def _local_experts(self, op: str, num_experts: Any) -> int:
        self._require_count(op, "num_experts", num_experts)
        if num_experts % (size := self._group.size):
            self._refuse(op, f"num_experts={num_experts} is not divisible by the {size} ranks")
        return int(num_experts) // size

    def _require_totals(self, op: str, totals: Tensor | None, local_experts: int) -> None:
        name = "cumulative_local_expert_recv_stats"
        if totals is not None and self._describe(op, name, totals, 1)[1].numel != local_experts:
            self._refuse(op, f"{name} must have an entry for each of the {local_experts} experts")

    # Moving rows.

    def _route(
        self,
        handle: Handle,
        ids: Tensor,
        weights: Tensor,
        schedule: Schedule,
        **placement: Any,
    ) -> Routed:
        """Waits for the counts, with no rows under way yet. So the host never waits for those."""
        host_counts: list[int] = []

        def route(ids: Tensor, weights: Tensor) -> Sequence[Tensor]:
            weights = or_unused(weights, ids)
            # The weights are the smallest tensor at hand that can stand in for the tokens.
            sent = uc.moe_dispatch(weights, ids, weights, **placement, group=self._group)
            handle._routes = sent.handle
            host_counts.extend(sent.tokens_per_expert.tolist())
            return sent.topk_ids, sent.topk_weights, sent.tokens_per_expert

        (ids, weights, counts), _ = self._scheduler.run("dispatch", route, (ids, weights), schedule)
        return Routed(ids, weights, counts, host_counts)

    def _combine(
        self,
        x: Tensor,
        handle: Handle,
        weights: Tensor,
        bias: Any,
        schedule: Schedule,
        back: Callable[[Tensor, Any], Tensor],
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """`back(weights, routes)` returns the weights to their tokens."""
        framework, rows = self._describe("combine", "x", x, 2)
        total = rows.resized(0, handle._ids.shape[0])
        biases = self._biases(bias, total.shape)

        def combine(
            x: Tensor, weights: Tensor, handle: Handle, *biases: Tensor
        ) -> Sequence[Tensor]:
            if len(biases) > 1:
                wide = FLOAT32 if rows.dtype.itemsize < FLOAT32.itemsize else rows.dtype
                first, *others = (framework.cast(each, wide) for each in biases)
                biases = (sum(others, first),)
            summed = uc.moe_combine(x, handle._routes, bias=biases[0] if biases else None)
            return [summed] if weights is None else [summed, back(weights, handle._routes)]

        specs = [total] if weights is None else [total, handle._ids.like(dtype=FLOAT32)]
        operands = x, weights, handle, *biases
        made, event = self._scheduler.run("combine", combine, operands, schedule, lambda: specs)
        return made[0], None if weights is None else made[1], self._overlap(event)

    def _biases(self, bias: Any, shape: tuple[int, ...]) -> list[Tensor]:
        given = bias if isinstance(bias, tuple) else [bias]
        biases = [each for each in given if each is not None]
        for each in biases:
            if (found := self._describe("combine", "bias", each)[1]).shape != shape:
                self._refuse("combine", f"bias is {found}, but the result is {list(shape)}")
        return biases

    def _require_weights(self, weights: Tensor, shape: tuple[int, ...]) -> None:
        _, found = self._describe("combine", "topk_weights", weights)
        if (found.shape, found.dtype) != (shape, FLOAT32):
            self._refuse("combine", f"topk_weights is {found}, but must be float32{list(shape)}")

    def _barrier(self) -> None:
        """In the order of the current stream."""
        framework, probe = self._describe("barrier", "the probe", self._probe())
        uc.all_reduce(framework.zeros(probe.like([1], FLOAT32)), group=self._scheduler.group)


def or_unused(weights: Tensor | None, ids: Tensor) -> Tensor:
    """The ops always carry weights. Nobody reads these, and leaving them unset saves a launch."""
    if weights is not None:
        return weights
    framework = framework_of(ids)
    assert framework is not None
    return framework.empty(framework.spec(ids).like(dtype=FLOAT32))


def as_given(tensors: Sequence[Tensor]) -> Any:
    """A tensor, or one with its scales."""
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def round_up(count: Any, multiple: int) -> Any:
    return (count + multiple - 1) // multiple * multiple
