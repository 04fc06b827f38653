"""The connection of a group whose links make it leave every call to NCCL."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from unicomm import CommError
from unicomm.plugin import Call, Connection, Runner


class Unmapped(Connection):
    """It maps the peers only if a call comes all the same: for lack of NCCL, or by tuning."""

    asynchronous = True

    def __init__(self, reason: str, map_peers: Callable[[], Connection]) -> None:
        self._reason, self._map_peers = reason, map_peers
        self._idle = self._arena = Connection()

    def arena(self) -> Connection:
        """Collective the first time."""
        if self._arena is self._idle:
            self._arena = self._map_peers()
        return self._arena

    def defers_call(self, call: Call) -> str | None:
        return self._reason

    def copy_waits(self, address: int, stream: int) -> bool:
        return self._arena.copy_waits(address, stream)

    def shared_memory(self) -> AbstractContextManager[object]:
        return self._arena.shared_memory()

    def register_graphs(self) -> None:
        self._arena.register_graphs()

    def synchronize(self) -> None:
        self._arena.synchronize()

    def fault(self) -> CommError | None:
        return self._arena.fault()

    def abort(self) -> None:
        self._arena.abort()

    def close(self) -> None:
        self._arena.close()


def build_on_arena(
    build: Callable[[Call, Connection], Runner], call: Call, connection: Connection
) -> Runner:
    return build(call, connection.arena() if isinstance(connection, Unmapped) else connection)
