"""What one call leaves behind for later ones, such as a MoE handle, and how graphs hold it.

A graph can hold only tensors. So it gets a ticket, a tensor with the number of the call that made
the state, and the state waits here for as long as the ticket lives.
"""

from __future__ import annotations

from typing import Any

from .._contracts.compiler import Operators
from .._contracts.framework import Framework
from .._contracts.spec import CPU, Tensor
from .._groups.group import Group
from .._groups.resolving import resolve

#: By group and the ticket's number.
TICKETED: dict[tuple[Group, int], Any] = {}


class State:
    """One that the caller gets. Under a tracer it has a ticket and sizes, and nothing else."""

    _group: Group
    _ticket: Tensor
    #: What the shapes of later calls on it follow from.
    _sizes: Any

    def _real_sizes(self) -> Any:
        """The same, of one that a call has filled in."""
        raise NotImplementedError


def issue_ticket(
    framework: Framework, operators: Operators, group: Group, number: int, state: Any
) -> Tensor:
    ticket = framework.from_ints([number], CPU)
    if state is not None:
        TICKETED[group, number] = state
        operators.when_freed(ticket, lambda: TICKETED.pop((group, number)))
    return ticket


def redeem(stand_in: State) -> Any:
    """The state behind what compiled code has returned in its place."""
    return TICKETED[resolve(stand_in._group), stand_in._ticket.item()]
