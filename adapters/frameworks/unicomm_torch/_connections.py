"""unicomm's own connections to a torch store, which all groups of a process share.

The store's holder has a socket for each connection, so one for each group would soon be too many.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist


class Connections:
    """They bear none of the prefixes of `store`, so their keys must be unique by themselves."""

    def __init__(self, store: Any) -> None:
        self._store, self._shared = store, None
        #: For waits, which block a connection: those that nobody waits on now.
        self.idle: list[Any] = []

    def shared(self) -> Any:
        """For calls that do not wait."""
        if self._shared is None:
            self._shared = self._store.clone()
        return self._shared


#: By the id of the store, which each keeps alive.
_known: weakref.WeakValueDictionary[int, Connections] = weakref.WeakValueDictionary()


def connections_to(store: Any) -> Connections:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return _known.setdefault(id(store), Connections(store))
