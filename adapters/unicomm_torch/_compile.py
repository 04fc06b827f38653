"""torch.compile's means, as unicomm.plugin.Compiler lists them. It knows no op."""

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
from torch._dynamo.exc import Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed import ProcessGroup
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import CheckpointPolicy

from unicomm.plugin import Spec, Tensor

from ._eager import leave_eager as leave_eager
from ._framework import STAND_INS

#: Takes tensors, and the shapes that the graph has worked out for this run.
Step = Callable[[Sequence[Tensor], Sequence[Sequence[int]]], Sequence[Tensor]]

_Entry = tuple[Step, list[tuple[Any, str]], list[int]]

_library = torch.library.Library("unicomm", "FRAGMENT")
#: A graph can hold only a name for each step, and for its results' specs less their lengths.
_steps: dict[str, _Entry] = {}

#: Raised while tracing, it breaks the graph, or is an error with `fullgraph=True`.
GraphBreak: type[Exception] = Unsupported


class BadValue(Unsupported, ValueError):  # type: ignore[misc]
    pass


class BadType(Unsupported, TypeError):  # type: ignore[misc]
    pass


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """A bad argument breaks the graph, so that the eager call raises the error.

    With `fullgraph=True` the user gets the break itself, so it has the error's class and text.
    """
    token = STAND_INS.set((FakeTensor, FunctionalTensor))
    try:
        yield
    except ValueError as error:
        raise BadValue(str(error)) from None
    except TypeError as error:
        raise BadType(str(error)) from None
    finally:
        STAND_INS.reset(token)


def constant(function: Callable[[Any], int]) -> Callable[[Any], int]:
    """Dynamo really calls the function as it traces, and keeps the result."""

    def traced(argument: Any) -> int:
        with _tracing():
            return function(getattr(argument, "real_obj", argument))  # it wraps a ProcessGroup

    return torch.compiler.assume_constant_result(traced)  # type: ignore[no-any-return]


def needs_id(group: Any) -> bool:
    """An older dynamo cannot give `constant` a process group that is written in Python."""
    return isinstance(group, ProcessGroup) and type(group) is not ProcessGroup


def in_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo does not look into the function, which runs as plain Python on fake tensors.

    Symbolic numbers take their present values, except in keyword arguments.
    """

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        with _tracing():
            return function(*tree_map(_concrete, args), **kwargs)

    return torch.compiler.allow_in_graph(traced)  # type: ignore[no-any-return]


def _concrete(value: Any) -> Any:
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    return kind(value) if kind else value


def may_break() -> bool:
    return not InstructionTranslator.current_tx().one_graph


def ordered(
    name: str,
    step: Step,
    tensors: Sequence[Tensor],
    results: Sequence[Spec],
    shapes: Sequence[Sequence[int]] = (),
) -> list[Tensor]:
    """Puts `step` in the graph, to run exactly once and after every earlier one.

    Its results must be dense and new. It gets `shapes`, which may be symbolic here, as integers.
    """
    with torch.no_grad():
        if not is_fake(tensors[0]):  # the "eager" backend runs dynamo's graph as it is
            return [*step(tensors, shapes)]
        kinds = [(getattr(torch, spec.dtype.name), str(spec.device)) for spec in results]
        shapes = [*(spec.shape for spec in results), *shapes]
        ranks = [*map(len, shapes)]
        key = secrets.token_hex(8)  # a count could name another step in a graph loaded from disk
        _steps[key] = step, kinds, ranks
        with _never_recomputed():
            return [*_operator(name)(key, [*tensors], [*itertools.chain(*shapes)])]


@contextlib.contextmanager
def _never_recomputed() -> Iterator[None]:
    """A checkpoint marks nodes for recomputation, which would take a step out of the order."""
    mode = get_proxy_mode()
    nodes = mode.tracer.graph.nodes if mode else ()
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
    # A first call connects and allocates, which a capture must not.
    tags = [torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag]
    _library.define(f"{name}(str key, Tensor[] tensors, SymInt[] lengths) -> Tensor[]", tags=tags)
    _library.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"unicomm::{name}", _allocate, lib=_library)
    target = getattr(torch.ops.unicomm, name).default
    _register_effectful_op(target, _EffectType.ORDERED)
    register_lowering(target, type_promotion_kind=None)(functools.partial(_lower, target))
    return target


def _lower(target: Any, *args: Any) -> Any:
    """Inductor files the order of effects under names that its scheduler does not look up."""
    graph = V.graph
    results = fallback_handler(target, add_to_fallback_set=False)(*args)
    kernel = next(op for op in graph.operations[::-1] if getattr(op, "op_overload", 0) is target)
    if previous := getattr(graph, "unicomm_step", None):
        graph.additional_buffer_deps[kernel.get_operation_name()].add(previous)
    graph.unicomm_step = kernel.get_name()
    return results


def _step(key: str) -> _Entry:
    try:
        return _steps[key]
    except KeyError:
        raise RuntimeError(
            "a graph with unicomm's ops was compiled by another process, and cannot run in this "
            "one: do not export or precompile it"
        ) from None


def _run(key: str, tensors: list[Tensor], lengths: list[int]) -> list[Tensor]:
    step, kinds, ranks = _step(key)
    return [
        *step(tensors, _shapes(ranks, lengths)[len(kinds) :] if len(ranks) > len(kinds) else ())
    ]


def _allocate(key: str, tensors: list[Tensor], lengths: list[int]) -> list[Tensor]:
    _, kinds, ranks = _step(key)
    return [
        torch.empty(shape, dtype=dtype, device=device)
        for (dtype, device), shape in zip(kinds, _shapes(ranks, lengths), strict=False)
    ]


def _shapes(ranks: Sequence[int], lengths: Sequence[int]) -> list[tuple[int, ...]]:
    rest = iter(lengths)
    return [tuple(itertools.islice(rest, rank)) for rank in ranks]
