"""torch.compile's means, as unicomm.plugin.Compiler lists them. It knows no op."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map

from unicomm.plugin import Operators

from . import _operators
from ._eager import leave_eager as leave_eager

operators: Operators = _operators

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
    try:
        with operators.stand_ins():
            yield
    except ValueError as error:
        raise BadValue(str(error)) from None
    except TypeError as error:
        raise BadType(str(error)) from None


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
