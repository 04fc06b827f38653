"""Finds out whether a framework's reshapes and slices are writable views.

Ops fill their results through them, so with copies a call would return memory that nothing wrote.
Transposes are only ever read, and may be copies.
"""

from __future__ import annotations

from collections.abc import Callable

from .._contracts.framework import Framework
from .._contracts.spec import FLOAT32, Device, Spec, Tensor
from .._system.interrupts import reraise_interrupt

_ROWS, _COLUMNS = 2, 3


def missing_views(framework: Framework, device: Device) -> str | None:
    """Why the framework cannot be used, if so. It allocates, but runs nothing on the device."""
    # Each way to make a view of a matrix, and the element at which that view starts.
    views: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
        "reshape": (lambda matrix: framework.reshape(matrix, (_ROWS * _COLUMNS,)), 0),
        "slice of rows": (lambda matrix: matrix[1:], _COLUMNS),
        "slice of columns": (lambda matrix: matrix[:, 1:], 1),
    }
    for name, (view_of, first) in views.items():
        try:
            matrix = framework.empty(Spec((_ROWS, _COLUMNS), FLOAT32, device))
            view = view_of(matrix)
            if not isinstance(view, framework.tensor_type):
                continue
            is_copy = (
                framework.pointer(view) != framework.pointer(matrix) + first * FLOAT32.itemsize
            )
            is_read_only = not framework.is_writable(view)
        except Exception as error:  # nothing is lost silently: an op that needs it raises too
            reraise_interrupt(error)
            continue
        if is_copy or is_read_only:
            return (
                f"the {framework.name} adapter is refused: a {name} of its tensors is "
                f"{'a copy' if is_copy else 'read-only'}, not a writable view, "
                "so the results written to it would be lost"
            )
    return None
