"""States that compiled calls have made, such as MoE handles.

A graph can hold only tensors. So it gets a ticket, a tensor with the number of the call that made
the state, and the state waits here for as long as the ticket lives.
"""

from __future__ import annotations

from typing import Any

from .._groups.group import Group

#: By group and the ticket's number.
TICKETED: dict[tuple[Group, int], Any] = {}
