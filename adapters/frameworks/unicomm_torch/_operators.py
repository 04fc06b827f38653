"""Calls as operators of torch's dispatcher, as unicomm.plugin.Operators lists the means."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from unicomm import UnsupportedError
from unicomm.plugin import Spec, Tensor

from ._framework import STAND_INS
from ._modes import STAND_IN_TYPES, has_stand_in, is_watched
from ._modes import unwatched as unwatched

#: Takes tensors, and the shapes that the graph has worked out for this run.
Step = Callable[[Sequence[Tensor], Sequence[Sequence[int]]], Sequence[Tensor]]

#: A step, its results' dtypes and devices if they are known, and how many dims each shape has.
_Entry = tuple[Step, list[tuple[Any, str]] | None, list[int]]

_library = torch.library.Library("unicomm", "FRAGMENT")
#: An operator's arguments can hold only a name for each step.
_steps: dict[str, _Entry] = {}

_ModeKey = torch._C._TorchDispatchModeKey
_TAGS = [
    torch.Tag.cudagraph_unsafe,  # a first call connects and allocates, which a capture must not
    torch.Tag.nondeterministic_seeded,  # or tracers would run it on constants, and keep the result
    torch.Tag.pt2_compliant_tag,
]


def is_tracing(tensors: Sequence[Tensor]) -> bool:
    modes = map(torch._C._get_dispatch_mode, (_ModeKey.FAKE, _ModeKey.FUNCTIONAL))
    return any(modes) or get_proxy_mode() is not None or has_stand_in(tensors)


@contextlib.contextmanager
def stand_ins() -> Iterator[None]:
    token = STAND_INS.set(STAND_IN_TYPES)
    try:
        yield
    finally:
        STAND_INS.reset(token)


def ordered(
    name: str,
    step: Step,
    tensors: Sequence[Tensor],
    results: Sequence[Spec] | None,
    shapes: Sequence[Sequence[int]] = (),
) -> list[Tensor]:
    # torch.export records a change of the mode, which would then hide a missing gradient.
    with torch.no_grad() if _needs_grad(tensors) else contextlib.nullcontext():
        if not is_watched(tensors):  # as when the "eager" backend runs dynamo's graph
            return [*step(tensors, shapes)]
        kinds = [(getattr(torch, spec.dtype.name), str(spec.device)) for spec in results or ()]
        shapes = [*(spec.shape for spec in results or ()), *shapes]
        key = secrets.token_hex(8)  # a count could name another step in a graph loaded from disk
        _steps[key] = step, None if results is None else kinds, [*map(len, shapes)]
        operator = _operator(name)
        with _in_a_graph(operator) if get_proxy_mode() else _for_one_call(key):
            return [*operator(key, [*tensors], [*itertools.chain(*shapes)])]


def _needs_grad(tensors: Sequence[Tensor]) -> bool:
    return bool(torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))


@contextlib.contextmanager
def _for_one_call(key: str) -> Iterator[None]:
    try:
        yield
    finally:
        del _steps[key]


@contextlib.contextmanager
def _in_a_graph(operator: Any) -> Iterator[None]:
    """A checkpoint marks nodes for recomputation, which would take a step out of the order."""
    from ._inductor import keep_in_order  # its imports take seconds

    keep_in_order(operator)
    nodes = get_proxy_mode().tracer.graph.nodes
    before = len(nodes)
    yield
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        if node.meta.pop("recompute", None) and torch.is_tensor(node.meta.get("val")):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def write(target: Tensor, source: Tensor) -> None:
    with torch.no_grad():
        target.copy_(source)


def zeros(spec: Spec) -> Tensor:
    return torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype.name), device=str(spec.device))


def owned(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """The tensors, copied where a step could not return them: compiled code overwrites them."""
    taken, results = {other.untyped_storage().data_ptr() for other in others}, []
    for tensor in tensors:
        if tensor.data_ptr() in taken or tensor.storage_offset() or not tensor.is_contiguous():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        taken.add(tensor.data_ptr())
        results.append(tensor)
    return results


def when_freed(tensor: Tensor, callback: Callable[[], object]) -> None:
    weakref.finalize(tensor.untyped_storage(), callback)


@functools.cache
def _operator(name: str) -> Any:
    name = re.sub(r"\W", "_", name)
    if not hasattr(torch.ops.unicomm, name):  # "x.backward" and "x_backward" are one operator
        schema = f"{name}(str key, Tensor[] tensors, SymInt[] lengths) -> Tensor[]"
        _library.define(schema, tags=_TAGS)
        _library.impl(name, _run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"unicomm::{name}", _allocate, lib=_library)
        _register_effectful_op(getattr(torch.ops.unicomm, name).default, _EffectType.ORDERED)
    return getattr(torch.ops.unicomm, name).default


def _step(key: str) -> _Entry:
    try:
        return _steps[key]
    except KeyError:
        raise RuntimeError(
            "a graph with unicomm's ops was compiled by another process, or recorded without "
            "torch.fx, and cannot run here: do not save or precompile it"
        ) from None


def _run(key: str, tensors: list[Tensor], lengths: list[int]) -> list[Tensor]:
    step, kinds, ranks = _step(key)
    first = len(kinds or ())
    shapes = _shapes(ranks, lengths)[first:] if len(ranks) > first else ()
    call = functools.partial(unwatched, functools.partial(step, tensors, shapes))
    if _needs_grad(tensors):
        return [*_Replayed.apply(call, *tensors)]
    return [*call()]


class _Replayed(torch.autograd.Function):  # type: ignore[misc]
    """A step of a graph that is run under autograd. torch would only warn, and drop gradients."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise UnsupportedError(
            "a traced graph's unicomm ops have no gradient: trace the backward pass with the "
            "forward one, or use torch.compile"
        )


def _allocate(key: str, tensors: list[Tensor], lengths: list[int]) -> list[Tensor]:
    _, kinds, ranks = _step(key)
    if kinds is None:
        raise UnsupportedError("the shapes of this unicomm call are known only as it runs")
    return [
        torch.empty(shape, dtype=dtype, device=device)
        for (dtype, device), shape in zip(kinds, _shapes(ranks, lengths), strict=False)
    ]


def _shapes(ranks: Sequence[int], lengths: Sequence[int]) -> list[tuple[int, ...]]:
    rest = iter(lengths)
    return [tuple(itertools.islice(rest, rank)) for rank in ranks]
