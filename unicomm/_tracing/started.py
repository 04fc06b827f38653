"""`start` under torch.compile. A graph's steps run in order, so it is traced as the direct call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._ops.send_recv import recv, send
from .._ops.start import is_op
from .compiler import compiler
from .escapes import break_graph, object_at


class Traced:
    """The work of a call that is a step of the graph."""

    def __init__(self, result: Any) -> None:
        self._result = result

    def wait(self) -> Any:
        return self._result

    def done(self) -> bool:
        return True


def start(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Traced:
    if not _is_collective(id(op)):  # as direct calls, two ranks' sends could wait for each other
        break_graph("start is given a message, or no op")
    return Traced(op(*args, **kwargs))


def wait(work: object) -> None:
    break_graph("the work was started outside the graph")


done = wait


@compiler.constant
def _is_collective(op_id: int) -> int:
    op = object_at(op_id)
    return is_op(op) and op not in (send, recv)
