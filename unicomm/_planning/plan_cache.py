"""A bounded cache for plans. Token counts make new ones without end."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from .._system.interrupts import ignoring

_MAX_REPEATED = 1024
_MAX_NEW = 64
_MAX_SEEN = 4096


class PlanCache:
    """Keeps a plan for long only once it has been asked for twice.

    Each addition drops at most one plan, so no call pays for many. And plans that are used once
    never pile up, which would set off a full run of Python's garbage collector in some call.
    """

    def __init__(self) -> None:
        self._repeated: OrderedDict[Hashable, Any] = OrderedDict()
        self._new: OrderedDict[Hashable, Any] = OrderedDict()
        #: The hashes of recent keys, by which a plan that has been dropped as new is known again.
        self._seen: OrderedDict[Hashable, None] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        """None if there is no such plan."""
        plan = self._repeated.get(key)
        if plan is None and (plan := self._new.pop(key, None)) is not None:
            _add(self._repeated, key, plan, _MAX_REPEATED)
        return plan

    def add(self, key: Hashable, plan: Any, is_cheap: bool = False) -> Any:
        """One that `is_cheap` to make again is not kept at all the first time."""
        if (seen := hash(key)) in self._seen:
            _add(self._repeated, key, plan, _MAX_REPEATED)
            return plan
        _add(self._seen, seen, None, _MAX_SEEN)
        if not is_cheap:
            _add(self._new, key, plan, _MAX_NEW)
        return plan

    def clear(self) -> None:
        for table in (self._repeated, self._new, self._seen):
            table.clear()


def _add(table: OrderedDict[Hashable, Any], key: Hashable, value: Any, limit: int) -> None:
    table[key] = value
    if len(table) > limit:
        with ignoring(KeyError):  # another thread has just cleared it
            table.popitem(last=False)
