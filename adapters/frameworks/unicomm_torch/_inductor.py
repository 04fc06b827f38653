"""Inductor files the order of effects under names that its scheduler does not look up."""

from __future__ import annotations

import functools
from typing import Any

from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V


@functools.cache
def keep_in_order(operator: Any) -> None:
    register_lowering(operator, type_promotion_kind=None)(functools.partial(_lower, operator))


def _lower(target: Any, *args: Any) -> Any:
    graph = V.graph
    results = fallback_handler(target, add_to_fallback_set=False)(*args)
    kernel = next(op for op in graph.operations[::-1] if getattr(op, "op_overload", 0) is target)
    if previous := getattr(graph, "unicomm_step", None):
        graph.additional_buffer_deps[kernel.get_operation_name()].add(previous)
    graph.unicomm_step = kernel.get_name()
    return results
