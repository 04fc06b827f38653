"""One NCCL communicator, from its making to its end."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.util import Finalize

from nccl.bindings import nccl

from _unicomm_shared.gpu.driver import Gpu
from unicomm import CommError
from unicomm.plugin import Outcome, awake_seconds

IN_PROGRESS, SUCCESS = int(nccl.Result.InProgress), int(nccl.Result.Success)

_TICK_SECONDS = 0.002
#: Enough for NCCL to free a communicator, unless it waits for a peer or for a graph's deletion.
_FREE_SECONDS = 5.0
#: An abort gives a call so long to leave NCCL by itself.
_BLOCKED_CALL_SECONDS = 1.0
#: An aborted kernel sends garbage, so the peers' replays must first have learnt of the failure.
_NEWS_SECONDS = 0.5


class Handle:
    """Lets one thread into NCCL at a time, and ends the communicator on a thread of its own.

    The communicator blocks, as a non-blocking one starts a thread for each call. A call that waits
    for a peer or for the device's queue then stays in NCCL, and an abort ends it there.

    With NCCL_COMM_BLOCKING=0 such a call returns at once, and `state` is `IN_PROGRESS` until NCCL's
    own thread has finished it. An abort then never meets a call.
    """

    def __init__(self, gpu: Gpu, size: int, rank: int, identity: bytearray) -> None:
        #: An argument for the functions that are given to `call`, and for no others.
        self.comm = 0
        #: Whether a graph has captured a call. NCCL finalizes only once such graphs are deleted.
        self.is_in_graph = False
        self._gpu = gpu
        self._blocks = os.environ.get("NCCL_COMM_BLOCKING") != "0"
        # Re-entrant, as a signal handler may take them again.
        self._calling = threading.RLock()
        self._looking = threading.RLock() if self._blocks else self._calling
        self._is_aborted = self._is_finalized = False
        #: When `close` or `abort` first came, and how long the flush may take from then on.
        self._ended_at: float | None = None
        self._flush_seconds = 0.0
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._made: Outcome[None] = Outcome()
        self._freed: Outcome[None] = Outcome()
        self._at_exit = Finalize(None, self._delay_exit, exitpriority=-1)  # after the groups close
        # One thread serves both ends, since at exit Python refuses to start another.
        place = size, rank, identity
        threading.Thread(target=self._live, args=place, name="unicomm-nccl", daemon=True).start()

    def call(self, function: Callable[[], object]) -> None:
        with self._calling:
            if self._ended_at is not None:
                raise CommError("NCCL has been aborted")
            function()

    def has_queued(self) -> bool:
        """Whether a call that has returned is known to be on its stream, without asking NCCL."""
        return self._blocks and self._ended_at is None

    def state(self) -> int | None:
        """NCCL's result for the work so far, or None once the communicator is ending."""
        with self._looking:
            if self._ended_at is not None:
                return None
            if not self.comm:
                if not self._made.done():
                    return IN_PROGRESS
                self._made.result()
            return int(nccl.comm_get_async_error(self.comm))

    def abort(self) -> None:
        """Drops all queued work. It does not wait."""
        self._is_aborted = True
        self._end()

    def close(self, flush_seconds: float) -> None:
        """Delivers what NCCL still holds, and aborts if that takes longer than `flush_seconds`.

        A flush may need a peer that waits for this rank elsewhere, so a slow one goes on in the
        background.
        """
        self._flush_seconds = flush_seconds
        self._end()
        self._freed.wait(_FREE_SECONDS)

    def _end(self) -> None:
        if self._ended_at is None:
            self._ended_at = time.monotonic()
        self._wake.put(None)

    def _seconds_since_end(self) -> float:
        assert self._ended_at is not None
        return awake_seconds(time.monotonic() - self._ended_at)

    def _live(self, size: int, rank: int, identity: bytearray) -> None:
        try:
            with self._gpu:
                self.comm = _make(size, rank, identity, self._blocks)
                self._made.set_result(None)
                self._wake.get()
                if self._is_aborted and self.is_in_graph:
                    time.sleep(_NEWS_SECONDS)
                self._wait_until_unused()
                free = nccl.comm_destroy if self._finalize() else nccl.comm_abort
                free(self.comm)
        except Exception as error:
            self._made.set_exception(error)  # later errors have nobody left to tell
        self._freed.set_result(None)
        self._at_exit.cancel()

    def _wait_until_unused(self) -> None:
        """No thread enters NCCL after the end, so each lock has to be free only once."""
        with self._looking:
            pass
        if self._calling.acquire(timeout=_BLOCKED_CALL_SECONDS if self._blocks else -1):
            self._calling.release()

    def _finalize(self) -> bool:
        """Whether it succeeded in time."""
        if self._is_aborted:
            return False
        try:
            nccl.comm_finalize(self.comm)
            while (state := nccl.comm_get_async_error(self.comm)) == IN_PROGRESS:
                if self._is_aborted or self._seconds_since_end() > self._flush_seconds:
                    break
                time.sleep(_TICK_SECONDS)
        except nccl.NCCLError:
            return False
        self._is_finalized = state == SUCCESS
        return self._is_finalized

    def _delay_exit(self) -> None:
        """What NCCL has not delivered would end with the process."""
        while self._ended_at is not None and not self._freed.wait(_TICK_SECONDS):
            waits_for_graph = self.is_in_graph and not self._is_finalized
            has_raised = hasattr(sys, "last_value")
            is_flushing = not (self._is_aborted or waits_for_graph or has_raised)
            if self._seconds_since_end() > max(_FREE_SECONDS, is_flushing * self._flush_seconds):
                return


def _make(size: int, rank: int, identity: bytearray, blocks: bool) -> int:
    config = nccl.Config()
    config.blocking = int(blocks)
    # The bindings may be newer than the library, which torch brings along.
    config.version = min(config.version, nccl.get_version())
    comm: int = nccl.comm_init_rank_scalable(size, rank, 1, identity, config.ptr)
    return comm
