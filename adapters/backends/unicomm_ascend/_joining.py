"""Makes an HCCL communicator among a group's ranks."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable

from unicomm.plugin import Peers, awake_seconds

from . import _cann, _serial
from ._linking import TICK_SECONDS, in_thread, link_pair

_MIN_JOIN_SECONDS = 120.0  # HCCL's own minimum
_MESSAGE_BUFFER_MEGABYTES = 20  # as in torch_npu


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
        place = peers.size, root, peers.rank
        if peers.only_messages:
            config = ctypes.byref(_cann.Config(_MESSAGE_BUFFER_MEGABYTES))
            _cann.call("HcclCommInitRootInfoConfig", *place, config, ctypes.byref(comm))
            link_pair(comm.value or 0, peers.rank)
        else:
            _cann.call("HcclCommInitRootInfo", *place, ctypes.byref(comm))

    _together(peers, prepare)
    root.raw = bytes.fromhex(peers.gather(root.raw.hex() if peers.rank == 0 else None)[0])
    with _serial.together(peers, ordinal):
        _together(peers, connect)
    return comm.value or 0, context.value or 0


def _together(peers: Peers, work: Callable[[], None]) -> None:
    """The work runs in a thread, as HCCL would wait minutes for a rank that has died or failed."""
    outcome, start = in_thread(work), time.monotonic()
    while True:
        done = outcome.wait(TICK_SECONDS)
        peers.check()
        error = outcome.result() if done else None
        peers.agree(f"HCCL could not connect: {error}" if error else None)
        busy = [rank for rank, has_ended in enumerate(peers.gather(done)) if not has_ended]
        if not busy:
            return
        if awake_seconds(time.monotonic() - start) > max(peers.timeout, _MIN_JOIN_SECONDS):
            raise peers.timeout_error(busy)
