"""The mark on a divided parameter, which its gradient and its optimizer state share."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import unicomm as uc
from unicomm.plugin import Tensor

from .shares import Cut

_IS_LOCAL = contextvars.ContextVar("is_local", default=False)
is_local = _IS_LOCAL.get


@contextlib.contextmanager
def locally() -> Iterator[None]:
    """Within it, this thread computes with this rank's parts as with plain tensors."""
    token = _IS_LOCAL.set(True)
    try:
        yield
    finally:
        _IS_LOCAL.reset(token)


class Part(NamedTuple):
    """A slice of a dense tensor, or an expert's whole tensor that other ranks lack.

    A parallel layer inside an expert has parameters that are both.
    """

    #: The class of the layer, and this rank's number in its group.
    layer: str
    rank: int
    #: Every group that divides it.
    groups: tuple[uc.Group, ...]
    cut: Cut | None = None
    #: The name of an expert's parameter in its layer.
    expert: str | None = None
    #: Whether the values have left the parameter's shape, so that `cut` no longer places them.
    is_reshaped: bool = False

    def added_to(self, known: Part | None) -> Part:
        """With what the layer inside or around this one has said of the same parameter."""
        if known is None or known == self:
            return self
        return (self if self.cut or not known.cut else known)._replace(
            groups=tuple(dict.fromkeys((*known.groups, *self.groups))),
            expert=self.expert or known.expert,
        )

    def require_replicas(self, tool: str, job_ranks: Iterable[int], own: int) -> None:
        """Not collective. For a call among the framework's `job_ranks`, of which this is `own`."""
        for group in self.groups:
            members = group._job_ranks
            if members[group.rank] != own or len({*members} & {*job_ranks}) > 1:
                raise self.refusal(f"{tool} takes the ranks' tensors for copies", REDUCING)

    def check_op(self, name: str, tensor: Tensor, group: uc.Group) -> None:
        """unicomm's own ops ask before they run. Their group may have another job's ranks."""
        if name in ("all_reduce", "broadcast") and tensor.ndim and not is_local():
            for divider in self.groups:
                if len(_processes(divider) & _processes(group)) > 1:
                    raise self.refusal(f"{name} takes the ranks' tensors for copies", REDUCING)

    def refusal(self, problem: str, way: str) -> RuntimeError:
        held = "slice of a parameter" if self.cut else "experts"
        return RuntimeError(
            f"{self.layer}: {problem}, but each rank of a unicomm layer holds only its own {held}. "
            f"{way}. If you do mean this rank's part, use local(tensor) or `with locally():`"
        )


def _processes(group: uc.Group) -> set[tuple[str, int]]:
    return {(process.host, process.pid) for process in group._owner.monitor.chain.processes}


CLIPPING = "Clip with the layers' clip_grad_norm_(model, max_norm)"
STEPPING = "Give slices an optimizer that treats each element alone, such as AdamW"
INITIALISING = "Initialise a dense model, and use from_dense or load_full_state_dict"
EXPORTING = (
    "Export full_state_dict(model), or a dense model that load_full_state_dict has filled with it"
)
REDUCING = (
    "Broadcast, average and shard it only among ranks that hold the same part. Experts need "
    "mean=True if you average the other gradients over their group"
)


def frames() -> Iterator[FrameType]:
    """Of the running functions, from the caller outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def selves() -> Iterator[Any]:
    """The objects whose methods are running, from the caller outwards."""
    for frame in frames():
        code = frame.f_code
        if code.co_flags & inspect.CO_OPTIMIZED and "self" in code.co_varnames + code.co_freevars:
            variables = frame.f_locals
            found = variables.get("self")
            # Before Python 3.13 the frame keeps this copy, and with it what the method deletes
            # later. It must stay if a debugger writes it back, or the method holds `locals()`.
            if isinstance(variables, dict) and not frame.f_trace and sys.getrefcount(variables) < 4:
                variables.clear()
            yield found


def is_in(frame: FrameType, *packages: str) -> bool:
    return _is_below(frame.f_globals.get("__name__"), packages)


@functools.lru_cache(1024)
def _is_below(module: str | None, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)
