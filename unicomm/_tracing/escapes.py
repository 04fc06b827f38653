"""Two ways out of the code that dynamo traces."""

from __future__ import annotations

import ctypes
from typing import Any

from .compiler import compiler


@compiler.in_graph
def break_graph(reason: str) -> None:
    raise compiler.GraphBreak(f"a unicomm call cannot be traced: {reason}")


def object_at(identity: int) -> Any:
    """The object with this id. Dynamo drops a graph when such an object dies."""
    return ctypes.cast(identity, ctypes.py_object).value
