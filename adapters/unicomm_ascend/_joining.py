"""Makes an HCCL communicator among a group's ranks."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread

from unicomm.plugin import Peers

from . import _cann

_TICK_SECONDS = 0.02
_MIN_JOIN_SECONDS = 120.0  # HCCL's own minimum


def join(peers: Peers, ordinal: int) -> tuple[int, int]:
    """Collective: a new communicator and its context, or UnsupportedError on every rank."""
    root = ctypes.create_string_buffer(_cann.ROOT_INFO_BYTES)
    comm, context = ctypes.c_void_p(), ctypes.c_void_p()

    def prepare() -> None:
        _cann.call("aclrtSetDevice", ordinal)
        _cann.call("aclrtGetCurrentContext", ctypes.byref(context))
        if peers.rank == 0:
            _cann.call("HcclGetRootInfo", root)

    def connect() -> None:
        _cann.call("aclrtSetCurrentContext", context)
        _cann.call("HcclCommInitRootInfo", peers.size, root, peers.rank, ctypes.byref(comm))

    _together(peers, prepare)
    root.raw = bytes.fromhex(peers.gather(root.raw.hex() if peers.rank == 0 else None)[0])
    _together(peers, connect)
    return comm.value or 0, context.value or 0


def _together(peers: Peers, work: Callable[[], None]) -> None:
    """The work runs in a thread, as HCCL would wait minutes for a rank that has died or failed."""
    future: Future[str | None] = Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except _cann.CannError as error:
            future.set_result(f"HCCL could not connect: {error}")

    Thread(target=run, name="unicomm-hccl", daemon=True).start()
    deadline = time.monotonic() + max(peers.timeout, _MIN_JOIN_SECONDS)
    while True:
        done = bool(wait([future], _TICK_SECONDS).done)
        peers.check()
        peers.agree(future.result() if done else None)
        busy = [rank for rank, has_ended in enumerate(peers.gather(done)) if not has_ended]
        if not busy:
            return
        if time.monotonic() > deadline:
            raise peers.timeout_error(busy)
