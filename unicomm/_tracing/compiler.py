"""What tracing needs of a compiler. It comes from the adapter of the framework that has dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from .._contracts.op import Tensors
from .._contracts.spec import Spec, Tensor
from .._registry.frameworks import load_framework


class Compiler(Protocol):
    GraphBreak: type[Exception]
    leave_eager: Callable[[Callable[..., Any]], None]
    constant: Callable[[Callable[[Any], int]], Callable[[Any], int]]
    needs_id: Callable[[Any], bool]
    in_graph: Callable[[Callable[..., Any]], Callable[..., Any]]
    may_break: Callable[[], bool]
    ordered: Callable[..., list[Tensor]]
    write: Callable[[Tensor, Tensor], None]
    zeros: Callable[[Spec], Tensor]
    owned: Callable[[Tensors, Tensors], list[Tensor]]
    when_freed: Callable[[Tensor, Callable[[], object]], None]


# No other framework has a compiler that unicomm serves, so the plugin API leaves this out.
compiler: Compiler = load_framework("torch").compiler()  # type: ignore[attr-defined]
