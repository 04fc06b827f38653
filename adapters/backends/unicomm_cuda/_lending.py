"""Lets the peers map this rank's allocations, with no collective call.

The owner posts an allocation's IPC handle on a board in the host's shared memory. A thread of each
peer maps it, and answers with its address there. Kernels read the answers as they run. So a graph
that was captured before them stages its rows only until they have come.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from _unicomm_shared.gpu.driver import Allocation, CudaError, Gpu
from unicomm.plugin import Peers, reraise_interrupt

from . import _mapping
from ._layout import LOAN_BYTES, LOANS, MAX_RANKS

_log = logging.getLogger("unicomm")

#: Lent in moe.cuh: where the allocation's entry and its copy are, and the tensor's offset.
Lent = tuple[int, int, int]
NOT_LENT: Lent = (0, 0, 0)

_POST = np.dtype([("is_open", "i8"), ("handle", "S128"), ("seen_at", "i8", MAX_RANKS)])
_TICK_SECONDS, _TICKS_BETWEEN_SWEEPS = 0.02, 25


class Lender:
    def __init__(self, peers: Peers, gpu: Gpu, table: Any, table_at: int, copy_at: int) -> None:
        """Collective. `table` is pinned memory, which kernels see at `table_at`."""
        self._peers, self._gpu, self._table_at, self._copy_at = peers, gpu, table_at, copy_at
        self._table = np.frombuffer(table, np.int64).reshape(LOANS, MAX_RANKS)
        self._others = [rank for rank in range(peers.size) if not peers.in_process[rank]]
        self._memory = peers.share_memory(peers.size * (8 + LOANS * _POST.itemsize))
        self._posted = np.frombuffer(self._memory, np.int64, peers.size)
        self._board = np.frombuffer(self._memory, _POST, offset=8 * peers.size).reshape(-1, LOANS)
        #: By the allocation's serial: its entry and its address. No entry is used twice.
        self._loans: dict[int, tuple[int, int]] = {}
        #: By owner and entry. None where mapping has failed.
        self._borrowed: dict[tuple[int, int], Allocation | None] = {}
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def locate(self, address: int, stays: Callable[[], bool]) -> Lent:
        """A tensor's place in a loan. Its allocation is lent now, if it is not yet and `stays`."""
        if self._thread is None and self._others:
            self._thread = threading.Thread(target=self._serve, name="unicomm-loans", daemon=True)
            self._thread.start()
        # An address alone proves nothing, as freed memory may return as another allocation.
        serial = _mapping.serial_at(address) if address and self._peers.size > 1 else -1
        if serial not in self._loans:
            if serial < 0 or len(self._loans) == LOANS or not stays():
                return NOT_LENT
            self._lend(serial, address)
        entry, first = self._loans[serial]
        at = entry * LOAN_BYTES
        return (self._table_at + at, self._copy_at + at, address - first) if first else NOT_LENT

    def in_use(self) -> object:
        """What kernels reach through loans. It stays valid while the result is kept."""
        return self._table, [*self._borrowed.values()]

    def close(self) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join()
        self._borrowed.clear()
        del self._posted, self._board
        self._memory.close()

    def _lend(self, serial: int, address: int) -> None:
        peers, entry = self._peers, len(self._loans)
        try:
            with _mapping.beside_captures(self._gpu):
                first = _mapping.piece_at(address).address
                handle = _mapping.export_handle(first) if self._others else ""
        except CudaError as error:
            reraise_interrupt(error)
            _log.info("a tensor cannot be lent to the peers, so its rows are staged: %s", error)
            self._loans[serial] = entry, 0
            return
        seen_at = [first * is_thread for is_thread in peers.in_process]
        post = self._board[peers.rank, entry]
        self._table[entry, : peers.size] = post["seen_at"][: peers.size] = seen_at
        post["handle"], post["is_open"] = handle, 1
        self._loans[serial] = entry, first
        self._posted[peers.rank] = entry + 1

    def _serve(self) -> None:
        rank = self._peers.rank
        for tick in itertools.count():
            if self._closing.wait(_TICK_SECONDS):
                return
            for owner in self._others:
                self._follow(owner)
            posted = self._posted[rank]
            self._table[:posted] = self._board["seen_at"][rank, :posted]
            if tick % _TICKS_BETWEEN_SWEEPS == 0:
                self._withdraw_freed()

    def _follow(self, owner: int) -> None:
        """Maps what the owner has posted, and unmaps what it has withdrawn."""
        posts = self._board[owner, : self._posted[owner]]
        has_answer = posts["seen_at"][:, self._peers.rank] != 0
        for entry in np.flatnonzero((posts["is_open"] != 0) != has_answer).tolist():
            post, key = posts[entry], (owner, entry)
            with contextlib.suppress(CudaError), _mapping.beside_captures(self._gpu):
                if not post["is_open"]:
                    self._borrowed.pop(key, None)
                    post["seen_at"][self._peers.rank] = 0
                elif key not in self._borrowed:
                    self._borrowed[key] = None
                    mapped = _mapping.map_handle(self._gpu, post["handle"].decode())
                    self._borrowed[key], post["seen_at"][self._peers.rank] = mapped, mapped.address

    def _withdraw_freed(self) -> None:
        """A peer's mapping keeps memory in use after its owner has freed it."""
        is_open = self._board["is_open"][self._peers.rank]
        with contextlib.suppress(CudaError), _mapping.beside_captures(self._gpu):
            for serial, (entry, first) in self._loans.copy().items():
                if is_open[entry] and _mapping.serial_at(first) != serial:
                    is_open[entry] = 0
